"""A covariance in whitened coordinates, where a GLS solution is an orthogonal projector."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, gram, indices, norm, or_one, product, transpose
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import MIN_LANES, in_lanes
from .._core.inputs import Data, as_array, cast, cutoff_for, working_dtype
from .._core.rank import as_floor, reveal
from .._core.span import Span, differentiable_span, span_of
from .._core.truncate import Axes
from .._distributions.covariance import Covariance, analyse_cov
from ._inputs import as_size
from ._jacobi import left_axes

_CPU_CHUNK_ELEMENTS = 2**12
_LOOSEST_TOLERANCE = 0.01


class Root(NamedTuple):
    """A square root of a covariance `Σ`. Columns past `rank` are zero.

    Attributes
    ----------
    factor, inverse
        `F` with `F F' = Σ`, and `W` with `W'F = I` and `W W' = Σ⁺`.
    scale
        The standard deviations, frozen. A constant gets a negligible one.
    cutoff
        The relative rounding in the entries of `Σ`.
    failed
        Whether `Σ` is no covariance. The factors are then zero.
    """

    factor: Array
    inverse: Array
    scale: Array
    rank: Array
    cutoff: Array
    failed: Array


def root_of(cov: Any, *others: Data, name: str = "cov") -> Root:
    """Check and factor `cov`, in the precision that it and the `others` call for."""
    cov = as_array(name, cov)
    return _root(analyse_cov(name, cov), cutoff_for(cov), working_dtype(cov, *others))


def identity_root(eye: np.ndarray) -> Root:
    """`root_of(eye)`, without the work."""
    cutoff = np.asarray(cutoff_for(eye), eye.dtype)
    parts: Any = eye, eye, eye.diagonal(), np.int32(len(eye)), cutoff, np.False_
    return Root(*parts)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _root(analysed: Covariance, cutoff: float, dtype: np.dtype) -> Root:
    failed = jnp.isnan(analysed.floor[0])
    factor, whitener = finite_or_zero(cast((analysed.factor, analysed.span.whitener), dtype))
    spread = lax.stop_gradient(norm(factor.T))
    smallest = jnp.where(spread > 0, spread, or_one(spread.max())).min()
    return Root(
        factor=factor,
        inverse=product(whitener, product(whitener.T, factor)),
        scale=jnp.where(spread > 0, spread, as_floor(smallest * cutoff)),
        rank=analysed.span.rank,
        cutoff=jnp.asarray(cutoff, dtype),
        failed=failed,
    )


def cpu_chunk(size: int) -> int:
    """How many square matrices of this size to work on together."""
    return max(_CPU_CHUNK_ELEMENTS // size**2, MIN_LANES)


@jax.jit
def row_space(rows: Array, scale: Array, cutoff: Array, most: Array) -> Span:
    """The differentiable span of `rows' rows`, whose columns err by `cutoff * scale`."""

    def kernel(*args: Array) -> Span:
        rows, floor, most = broadcast_lanes(jax.tree.map(in_lanes, args))
        return span_of(reveal(rows / floor[None], most)[0], floor, 1.0)

    scale = lax.stop_gradient(scale)
    span = run_kernel(kernel, rows, as_floor(cutoff * scale), most, cpu_chunk=cpu_chunk(len(rows)))
    return differentiable_span(span, gram(rows / scale[None]), scale)


@jax.jit
def axes_of(columns: Array, floor: Array) -> Axes:
    """The frozen axes of `columns columns'`, longest first; `floor` is each column's error.

    Trailing rows of zeros keep their own axes, last.
    """

    def kernel(*args: Array) -> Axes:
        return left_axes(*broadcast_lanes(jax.tree.map(in_lanes, args)))

    return run_kernel(kernel, columns, floor, cpu_chunk=cpu_chunk(len(columns)))


def variance_rounding(root: Root, combinations: Array) -> Array:
    """The error that rounding `Σ` leaves in `a'Σa`, for each column `a`."""
    # Independent errors in the entries make a matrix whose norm grows as sqrt(n).
    size = root.cutoff * len(root.scale) ** 0.5
    return size * jnp.square(root.scale[:, None] * combinations).sum(0)


def whitened_rounding(root: Root) -> Array:
    """How far rounding `Σ` can move an eigenvalue of `noise @ Σ⁺`."""
    return root.cutoff * jnp.square(root.scale[:, None] * root.inverse).sum()


def tolerance(root: Root, tol: Any) -> Array:
    """How near to 1 an eigenvalue of `noise @ Σ⁺` must be to count as a relation."""
    if tol is None:
        return _default_tolerance(root)
    array = as_size("tol", tol)
    if isinstance(array, np.ndarray) and not 0 < array < 1:
        raise ValueError(f"tol is {tol}, but must lie strictly between 0 and 1")
    return cast(array, root.scale.dtype)


@jax.jit
def _default_tolerance(root: Root) -> Array:
    rounding = lax.stop_gradient(whitened_rounding(root))
    return jnp.clip(rounding, jnp.sqrt(root.cutoff), _LOOSEST_TOLERANCE)


def on_support(root: Root) -> Array:
    """The identity of the whitened coordinates that are in use."""
    return jnp.diag((indices(len(root.scale), 1) < root.rank).astype(root.scale.dtype))


def outer_gram(columns: Array) -> Array:
    """`columns columns'`, exactly symmetric."""
    return gram(transpose(columns))
