"""Rows compressed to a fixed size, for streams and for data spread over devices."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, gram, or_one, pad_to, product, symmetric
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.host import holds_jax, host_rule
from .._core.inputs import Rows, as_rows, cast, padded, working_dtype
from .._core.merge import Tiers, combine, merge_tiers, one_tier
from .._core.rank import default_cutoff
from .._core.reduce import Triangle, centred, cpu_chunk, reduce_rows
from .._core.results import check_single, describe
from .._core.tangents import carried_by, with_rule
from .assemble import assemble
from .moments import Moments, row_moments
from .result import Fit
from .solve import Estimate, Layout, Options, as_options, solve

# Larger NumPy arrays, such as memory-mapped files, are read this much at a time.
READ_ELEMENTS = 2**22
# Shorter host chunks are padded to a few lengths, so that ragged ones share compilations.
_PADDED_BELOW_ROWS = 2**16


class Carriers(NamedTuple):
    """What derivatives ride on: `mean` in the data's units, `cov` over `outer(scale, scale)`."""

    nobs: Array
    mean: Array
    cov: Array
    scale: Array


class SufficientStats(eqx.Module):
    """All that a fit needs of some rows, in a size that does not depend on their number.

    Chunks may come in any number, size and order, and give the ranks of a single `fit`
    and its values to rounding. The object can be a `jax.lax.scan` carry, starting from
    `from_data` of zero rows, and derivatives pass through it.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> first = jsr.SufficientStats.from_data([1, 2], [2, 4])
    >>> print(first.merge(jsr.SufficientStats.from_data([3], [6])).fit().coef)
    [[2.]]
    """

    _tiers: Tiers
    _carriers: Carriers
    # Not static: a scan's carry may start in float64 on the host and go on in float32.
    # It holds one for x and one for y, or is a pair of vectors with one for each column.
    _cutoffs: Any
    _regressors: int = eqx.field(static=True)
    _intercept: bool = eqx.field(static=True)

    @classmethod
    def from_data(
        cls, x: Any, y: Any, *, intercept: bool = False, weights: Any = None
    ) -> "SufficientStats":
        """Compress rows, given as in `fit`. There may be none.

        NumPy arrays are read a piece at a time, so they may map a file larger than memory.
        """
        arrays = [x, y] if weights is None else [x, y, weights]
        if not all(isinstance(a, np.ndarray) and a.ndim and len(a) == len(x) for a in arrays):
            return from_chunk(x, y, weights, intercept, 0)
        step = max(READ_ELEMENTS * len(x) // max(x.size + y.size, 1), 1024)

        def chunk(start: int) -> SufficientStats:
            x, y, *weights = (a[start : start + step] for a in arrays)
            return jax.block_until_ready(from_chunk(x, y, (*weights, None)[0], intercept, start))

        stats = chunk(0)
        for start in range(step, len(x), step):
            stats = stats.merge(chunk(start))
        return stats

    @property
    def nobs(self) -> Array:
        """The total weight so far."""
        return self._tiers.triangles.nobs.sum(-1)

    @host_rule
    def merge(self, other: "SufficientStats") -> "SufficientStats":
        """The statistics of the rows of both."""
        if not isinstance(other, SufficientStats):
            raise TypeError(f"merge takes SufficientStats, not {type(other).__name__}")
        shapes = [_shape(stats) for stats in (self, other)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"cannot merge statistics with (n, p, intercept) = {shapes[0]} and {shapes[1]}"
            )
        return _merge(self, other, working_dtype(self._carriers.nobs, other._carriers.nobs))

    @host_rule
    def fit(
        self,
        *,
        rank: int | Array | None = None,
        resolution: Any = None,
        rtol: float | Array | None = None,
    ) -> Fit:
        """The `Fit` of all the rows. The options are those of `jaxsingreg.fit`."""
        options = as_options(rank, resolution, rtol, _shape(self)[1])
        return _fit(self, options, working_dtype(self._carriers.nobs))

    def __repr__(self) -> str:
        return describe(self, "nobs")


def _shape(stats: SufficientStats) -> tuple[int, int, bool]:
    check_single(stats, stats._carriers.nobs.ndim)
    return stats._regressors, len(stats._carriers.mean) - stats._regressors, stats._intercept


@host_rule
def from_chunk(x: Any, y: Any, weights: Any, intercept: bool, first_row: int) -> SufficientStats:
    rows = as_rows(x, y, weights, first_row=first_row)
    count = len(rows.x)
    if count == 0 or (count < _PADDED_BELOW_ROWS and not holds_jax(rows)):
        quantum = max(2 ** (count.bit_length() - 3), 16)
        rows = padded(rows, max(-(-count // quantum), 1) * quantum)
    return _from_rows(rows, Layout.of(rows, intercept), working_dtype(rows.x, rows.y))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_rows(rows: Rows, layout: Layout, dtype: np.dtype) -> SufficientStats:
    triangle, carriers = compress(cast(rows, dtype), layout)
    cutoffs = jnp.array(layout[2:], dtype)
    return SufficientStats(one_tier(triangle), carriers, cutoffs, *layout[:2])


@functools.partial(jax.jit, static_argnums=2)
def _merge(a: SufficientStats, b: SufficientStats, dtype: np.dtype) -> SufficientStats:
    a, b = cast((a, b), dtype)
    both = jax.tree.map(lambda *pair: jnp.stack(pair), a._carriers, b._carriers)
    tiers = merge_tiers(*lax.stop_gradient((a._tiers, b._tiers)))
    cutoffs = jnp.maximum(a._cutoffs, b._cutoffs).clip(min=default_cutoff(dtype))
    return SufficientStats(tiers, pool(both, a._intercept), cutoffs, a._regressors, a._intercept)


@functools.partial(jax.jit, static_argnums=2)
def _fit(stats: SufficientStats, options: Options, dtype: np.dtype) -> Fit:
    stats, options = cast((stats, options), dtype)
    triangle = combine(lax.stop_gradient(stats._tiers.triangles))
    layout = Layout(stats._regressors, stats._intercept, stats._cutoffs[0], stats._cutoffs[1])
    return fit_compressed(triangle, stats._carriers, options, layout)


def compress(rows: Rows, layout: Layout) -> tuple[Triangle, Carriers]:
    """The square triangle of some rows, and the carriers of its derivatives."""
    x, y, weights = jax.tree.map(jnp.asarray, rows)
    columns = layout.intercept + x.shape[1] + y.shape[1]

    def kernel(x: Array, y: Array, weights: Array | None) -> Triangle:
        triangle = reduce_rows([x, y], weights, layout.intercept)
        return triangle._replace(factor=pad_to(triangle.factor, columns))

    triangle = run_kernel(kernel, x, y, weights, cpu_chunk=cpu_chunk(len(x), columns))
    value = carriers_of(triangle, layout.intercept)
    moments, _ = row_moments(x, y, weights, value.mean, value.scale, layout.intercept)
    mean = moments.mean * or_one(value.scale)
    nobs, mean, cov = carried_by(value[:3], (moments.nobs, mean, moments.cov))
    return triangle, Carriers(nobs, mean, cov, value.scale)


def carriers_of(triangle: Triangle, intercept: bool) -> Carriers:
    """Carriers as plain functions of a triangle."""
    factor, mean, _, scale, _ = centred(triangle, intercept)
    scale = lax.stop_gradient(scale)
    cov = gram(factor / or_one(scale)[None])
    return Carriers(finite_or_zero(triangle.nobs), mean, cov, scale)


def _rescaled(cov: Array, old: Array, new: Array) -> Array:
    ratio = or_one(old) / or_one(new)
    return cov * ratio[:, None] * ratio[None]


def pool(parts: Carriers, intercept: bool) -> Carriers:
    """Join carriers stacked along their first axis."""
    nobs, scale = parts.nobs.sum(), lax.stop_gradient(parts.scale.max(0))
    share = parts.nobs / or_one(nobs)
    covs = jax.vmap(_rescaled, (0, 0, None))(parts.cov, lax.stop_gradient(parts.scale), scale)
    mean, cov = (share[:, None] * parts.mean).sum(0), (share[:, None, None] * covs).sum(0)
    if intercept:
        apart = (parts.mean - mean[None]) / or_one(scale)[None]
        cov += symmetric(product(apart.T, share[:, None] * apart))
    return Carriers(nobs, mean, cov, scale)


def fit_compressed(triangle: Triangle, carriers: Carriers, options: Options, layout: Layout) -> Fit:
    """Solve one triangle. Its cutoffs rise to those of its dtype, if it has been rounded."""
    dtype = triangle.factor.dtype
    cutoffs = [jnp.array(side, dtype, ndmin=1).clip(default_cutoff(dtype)) for side in layout[2:]]
    cutoffs = lax.stop_gradient(cutoffs)
    layout = layout._replace(x_cutoff=cutoffs[0], y_cutoff=cutoffs[1])

    def kernel(triangle: Triangle, options: Options, cutoffs: list[Array], _: Carriers) -> Estimate:
        arguments = broadcast_lanes(jax.tree.map(in_lanes, (triangle, options, cutoffs)))
        triangle, options, cutoffs = arguments
        return solve(triangle, options, layout._replace(x_cutoff=cutoffs[0], y_cutoff=cutoffs[1]))

    columns = triangle.factor.shape[1]
    # The carriers go in so that a JAX which has lost our rules raises; see `tangents`.
    estimate = run_kernel(
        kernel,
        triangle,
        options.usable()[0],
        cutoffs,
        carriers,
        cpu_chunk=cpu_chunk(columns, columns),
    )
    scale = or_one(estimate.scale)
    cov = _rescaled(carriers.cov, lax.stop_gradient(carriers.scale), scale)

    def residual_cov(value: Array, coef: Array, _constant: Array) -> Array:
        return with_rule(_residual_tangent, value, cov, coef, scale)

    moments = Moments(carriers.nobs, carriers.mean / scale, cov)
    return assemble(estimate, moments, residual_cov, options, layout)


def _residual_tangent(_value: Array, d_cov: Array, coef: Array, scale: Array) -> Array:
    x_scale, y_scale = jnp.split(scale, [len(coef)])
    eye = jnp.eye(len(y_scale), dtype=coef.dtype)
    to_residuals = jnp.concatenate([-coef * x_scale[:, None] / y_scale[None], eye])
    return symmetric(product(to_residuals.T, product(d_cov, to_residuals)))
