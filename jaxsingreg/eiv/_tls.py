"""Total least squares: regression when the regressors are noisy too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.arithmetic import apply, finite_or_zero, indices, or_one, product, symmetric
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.host import host_rule
from .._core.inputs import as_flag, as_rows, blank_where, cast, cutoff_for, working_dtype
from .._core.reduce import cpu_chunk
from .._core.results import describe
from .._core.span import Cholesky, Span, differentiable_cholesky
from .._core.tangents import carried_by, with_rule
from .._core.truncate import leading_projector
from .._distributions.covariance import analyse_cov
from .._regression.moments import row_moments
from ._data import reduce_data
from ._inputs import as_square
from ._pencil import Noise, Pencil, solve_pencil
from ._status import Checked, Status

# A chunk is rotated until its slowest member converges, and should stay in the first cache.
_CPU_LANES = 48


class TLSFit(Checked):
    """The total least squares estimate of `y = coef @ x + intercept`.

    Under `jax.vmap` every field gains the batch axes in front.

    Attributes
    ----------
    coef, intercept
        The coefficients; the constant, or zeros if none was fitted. NaN unless `ok`.
    status
        One flag of `Status` at most: `INVALID`, `NO_SOLUTION` or `NOT_UNIQUE`.
    """

    coef: Float[Array, "*batch p n"]
    intercept: Float[Array, "*batch p"]

    def __repr__(self) -> str:
        return describe(self, "status", "coef", "intercept")


@host_rule
def tls(x: Any, y: Any, *, noise_cov: Any = None, intercept: bool = False) -> TLSFit:
    """Fit `y = Θx` by the smallest correction of both `x` and `y` that makes it exact.

    A correction is measured by its Mahalanobis length under `noise_cov`. A problem that has
    no solution, or many, to within rounding gets NaN and a flag.

    Parameters
    ----------
    x, y
        Regressors `(N, n)` and responses `(N, p)`. A 1-D array is one column.
    noise_cov
        The noise covariance of a row of `[x y]` up to a factor, `(n + p, n + p)`, or its
        diagonal. A zero variance marks an exact column. By default the identity, which
        makes the answer depend on units.
    intercept
        Fit a constant too.

    Examples
    --------
    >>> from jaxsingreg import eiv
    >>> line = eiv.tls([0, 1, 2, 3], [1, 3, 2, 4], intercept=True)
    >>> print(line.ok, line.coef.round(9), line.intercept.round(9))
    True [[1.]] [1.]
    """
    x, y, _ = as_rows(x, y)
    (regressors, responses), intercept = (x.shape[1], y.shape[1]), as_flag("intercept", intercept)
    if regressors == 0:
        raise ValueError(f"x has shape {x.shape}, but needs at least one column")
    span = None
    if noise_cov is not None:
        noise_cov = as_square("noise_cov", noise_cov, regressors + responses, "to cover [x y]")
        if noise_cov.ndim == 2:
            span = analyse_cov("noise_cov", noise_cov).span
        elif isinstance(noise_cov, np.ndarray) and noise_cov.min() < 0:
            raise ValueError(f"noise_cov holds the negative variance {noise_cov.min()}")
    cutoffs = (cutoff_for(x),) * regressors + (cutoff_for(y),) * responses
    return _tls(x, y, noise_cov, span, intercept, cutoffs, working_dtype(x, y))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _tls(
    x: Array,
    y: Array,
    noise_cov: Array | None,
    span: Span | None,
    intercept: bool,
    cutoffs: tuple[float, ...],
    dtype: np.dtype,
) -> TLSFit:
    x, y, noise_cov, span = cast((x, y, noise_cov, span), dtype)
    regressors, responses = x.shape[1], y.shape[1]
    noise, invalid = _noise_basis(noise_cov, span)

    def kernel(x: Array, y: Array, noise: Noise | None) -> tuple[Array, Array, Array, Pencil]:
        data, noise = broadcast_lanes(
            (reduce_data([x, y], intercept), jax.tree.map(in_lanes, noise))
        )
        pencil = solve_pencil(data, noise, jnp.asarray(cutoffs, dtype)[:, None], responses)
        coef = -product(pencil.basis[:regressors, :responses], pencil.inverse)
        return coef, data.mean, data.scale, pencil

    chunk = min(cpu_chunk(len(x), intercept + len(cutoffs)), _CPU_LANES)
    coef, mean, scale, pencil = run_kernel(kernel, x, y, noise, cpu_chunk=chunk)
    status = jnp.where(invalid, jnp.int32(Status.INVALID), pencil.status)
    failed = status != 0

    moments, _ = row_moments(x, y, None, mean, scale, intercept)
    scale = or_one(scale)
    coef = carried_by(finite_or_zero(coef), _carrier(pencil, failed, moments.cov, scale, noise_cov))
    x_mean, y_mean = jnp.split(carried_by(mean, moments.mean * scale), [regressors])
    constant = y_mean - apply(coef.T, x_mean) if intercept else y_mean
    return blank_where(failed, TLSFit(status, coef.T, constant))


def _noise_basis(noise_cov: Array | None, span: Span | None) -> tuple[Noise | None, Array | bool]:
    """The noise's uncorrelated combinations, and whether `noise_cov` is no covariance."""
    if noise_cov is None:
        return None, False
    if span is None:
        usable = jnp.isfinite(noise_cov) & (noise_cov >= 0)
        basis = jnp.diag(1 / jnp.sqrt(or_one(finite_or_zero(noise_cov))))
        return Noise(basis, noise_cov == 0), ~usable.all()
    basis = span.whitener + span.relations[::-1].T
    exact = indices(len(basis), 1) >= span.rank
    return Noise(finite_or_zero(basis), exact), ~jnp.isfinite(basis).all()


def _carrier(
    pencil: Pencil, failed: Array, cov: Array, scale: Array, noise_cov: Array | None
) -> Array:
    """The coefficients `(n, p)` as a function of the moments `cov` and of `noise_cov`."""
    # In the frozen basis both covariances are diagonal. Whitened by their sum, the relations
    # are the leading eigenvectors of the noise, and only gaps across the cut matter.
    responses, size = len(pencil.inverse), len(scale)
    basis, inverse, sizes = (
        jnp.where(failed, 0, a) for a in (pencil.basis, pencil.inverse, pencil.sizes)
    )
    # Measuring the data against the sizes at the cut keeps that gap wide.
    unit = or_one(sizes[responses - 1] + jnp.where(pencil.exact, 0, sizes)[responses])
    noisy = (~pencil.exact).astype(sizes.dtype)
    lengths = or_one(jnp.hypot(sizes / unit, noisy))
    basis, inverse = basis / lengths[None], inverse * lengths[:responses, None]

    measured = basis * scale[:, None] / unit
    total = product(measured.T, product(cov, measured))
    noise = jnp.diag(noisy / lengths / lengths)
    if noise_cov is not None:
        matrix = finite_or_zero(jnp.diag(noise_cov) if noise_cov.ndim == 1 else noise_cov)
        noise = carried_by(noise, symmetric(product(basis.T, product(matrix, basis))))
    eye = jnp.eye(size, dtype=cov.dtype)
    whitener = differentiable_cholesky(Cholesky(eye, eye), total + noise, eye.diagonal()).inverse
    aligned = product(whitener.T, product(noise, whitener))
    leading = leading_projector(aligned, jnp.int32(responses))[:, :responses]
    on_x, on_y = jnp.split(product(basis, product(whitener, leading)), [size - responses])
    inverse = with_rule(lambda a, d_block: -product(a, product(d_block, a)), inverse, on_y)
    return -product(on_x, inverse)
