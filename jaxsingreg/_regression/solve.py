"""Solve: turn a triangle into the values of an estimate, in lanes, seeing no rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.arithmetic import apply, diagonal, gram, or_one, power_of_two, transpose
from .._core.inputs import Rows, as_flag, as_rank, as_resolution, as_rtol, cutoff_for, out_of_range
from .._core.rank import Pivoted, above_cutoff, as_floor, near_cutoff, reveal
from .._core.reduce import Triangle, centred
from .._core.results import status_of
from .._core.span import Cholesky, Span, cholesky_of, span_of
from .._core.truncate import Axes, principal_axes, truncated
from .design import Solution, least_squares
from .status import Status


class Options(NamedTuple):
    """The choices of `fit` that may be arrays."""

    rank: Array | None
    resolution: Array | None
    rtol: Array | None

    def usable(self) -> tuple["Options", Array]:
        """Harmless values in the place of bad traced ones, and whether there were any."""
        limits = np.iinfo(np.int32).max, np.inf, 1
        flags = [out_of_range(*pair) for pair in zip(self, limits, strict=True)]
        bad = jnp.asarray(flags).any()
        return jax.tree.map(lambda a: jnp.where(bad, jnp.zeros_like(a), a), self), bad


def as_options(rank: Any, resolution: Any, rtol: Any, responses: int) -> Options:
    checked: Any = (as_rank(rank, responses), as_resolution(resolution, responses), as_rtol(rtol))
    return Options(*checked)


class Layout(NamedTuple):
    """The columns of the triangle, and the precision in which each, or each side, came."""

    regressors: int
    intercept: bool
    x_cutoff: Array | float
    y_cutoff: Array | float

    @classmethod
    def of(cls, rows: Rows, intercept: Any) -> "Layout":
        flag = as_flag("intercept", intercept)
        return cls(rows.x.shape[1], flag, cutoff_for(rows.x), cutoff_for(rows.y))

    def cutoffs(self, rtol: Array | None) -> tuple[Array | float, Array | float]:
        if rtol is None:
            return self.x_cutoff, self.y_cutoff
        rtol = jnp.maximum(rtol, jnp.finfo(rtol.dtype).eps ** 2)[None]
        return rtol, rtol


class Estimate(NamedTuple):
    """Everything that a `Fit` and its derivatives are made from.

    Attributes
    ----------
    mean, spread, scale
        Per column of `[x y]`: the mean (zero without an intercept), and the root mean
        square about it and about zero.
    dof, freedom
        The number and the share of the rows that the regressors leave to the residuals.
    detected, kept
        The residual covariance before and after truncation.
    axes
        The axes along which `rank` or `resolution` truncate it, if either is given.
    failed
        Whether the input was not finite. The values are then finite placeholders.
    """

    nobs: Array
    mean: Array
    spread: Array
    scale: Array
    shortest: Solution
    basic: Solution
    x_rows: Pivoted | None
    x_rank: Array
    dof: Array
    freedom: Array
    detected: Cholesky
    axes: Axes | None
    spectrum: Array
    kept: Cholesky
    cov: Array
    span: Span
    status: Array
    failed: Array


def noise_floor(scale: Array, coef: Array, layout: Layout, rtol: Array | None) -> Array:
    """The rounding in each residual column, from the size of the terms that cancel."""
    x_cutoff, y_cutoff = layout.cutoffs(rtol)
    x_scale, y_scale = jnp.split(scale, [layout.regressors])
    return as_floor(y_cutoff * y_scale + apply(transpose(jnp.abs(coef)), x_cutoff * x_scale))


def yardstick(floor: Array, spread: Array, freedom: Array, resolution: Array | None) -> Array:
    """What each response is measured against when directions are dropped."""
    if resolution is None:
        return jnp.maximum(spread, floor)
    # Twice what rounding to a step leaves in a residual, whose variance is step² / 12.
    return jnp.maximum(2 * resolution * jnp.sqrt(freedom / 12)[None], floor)


def solve(triangle: Triangle, options: Options, layout: Layout) -> Estimate:
    regressors, count = layout.regressors, triangle.rows_used
    factor, mean, spread, scale, failed = centred(triangle, layout.intercept)
    x_cutoff, y_cutoff = layout.cutoffs(options.rtol)

    x, y = jnp.split(factor, [regressors], axis=1)
    y_scale = power_of_two(or_one(scale[regressors:]))
    constant = jnp.minimum(count, int(layout.intercept))
    fitted = least_squares(
        x,
        y,
        as_floor(x_cutoff * scale[:regressors]),
        y_scale,
        rounding=jnp.minimum(layout.x_cutoff / x_cutoff, 1).astype(x.dtype),
        most=count - constant,
    )
    x_rank = fitted.rank + constant
    dof = count - x_rank
    freedom = dof.astype(x.dtype) / or_one(count).astype(x.dtype)

    floor = noise_floor(scale, fitted.basic.coef, layout, options.rtol)
    detected, spectrum = reveal(fitted.residuals * (y_scale / floor)[None], dof)
    doubtful = fitted.near_cutoff | near_cutoff(spectrum, dof)
    kept, axes = detected, None
    if options.rank is not None or options.resolution is not None:
        measure = yardstick(floor, spread[regressors:], freedom, options.resolution)
        kept, axes = _truncate(detected, floor / measure, options)
        spectrum = spectrum if options.resolution is None else axes.sizes
    rounding = jnp.minimum(layout.y_cutoff / y_cutoff, 1).astype(x.dtype)
    span = span_of(kept, floor, rounding)
    cov = gram(kept.rows * floor[None])

    vanished = (diagonal(cov) < jnp.finfo(cov.dtype).tiny) & (kept.rows != 0).any(0)
    representable = jnp.isfinite(cov).all(0) & jnp.isfinite(floor) & ~vanished
    flags = {
        Status.NONFINITE: ~representable.all(0),
        Status.TOO_FEW_SAMPLES: (kept.rank == dof) & (kept.rank < len(cov)),
        Status.NEAR_CUTOFF: doubtful,
        Status.RANK_UNSUPPORTED: options.rank is not None and options.rank > kept.rank,
    }
    return Estimate(
        nobs=jnp.where(failed, 0, triangle.nobs),
        mean=mean,
        spread=spread,
        scale=scale,
        shortest=fitted.shortest,
        basic=fitted.basic,
        x_rows=fitted.x_rows,
        x_rank=jnp.where(failed, 0, x_rank),
        dof=dof,
        freedom=freedom,
        detected=cholesky_of(detected, floor),
        axes=axes,
        spectrum=spectrum,
        kept=cholesky_of(kept, floor),
        cov=cov,
        span=span,
        status=jnp.where(failed, jnp.int32(Status.NONFINITE), status_of(flags)),
        failed=failed,
    )


def _truncate(detected: Pivoted, weight: Array, options: Options) -> tuple[Pivoted, Axes]:
    axes, rotation = principal_axes(detected.rows * weight[None])
    rank = detected.rank
    if options.resolution is not None:
        rank = above_cutoff(axes.sizes, rank)
    if options.rank is not None:
        rank = jnp.clip(options.rank, 0, rank)
    return truncated(detected, rotation, rank), axes
