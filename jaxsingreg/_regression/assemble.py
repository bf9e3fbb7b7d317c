"""Make a differentiable `Fit` from an estimate's values and the moments of the data.

The derivatives are those of the estimate with both ranks held fixed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import (
    apply,
    gram,
    indices,
    norm,
    or_one,
    pad_to,
    product,
    safe_sqrt,
    symmetric,
)
from .._core.inputs import blank_where
from .._core.rank import direction_sizes
from .._core.span import differentiable_cholesky, differentiable_span, span_motion
from .._core.tangents import carried_by, with_rule
from .._core.truncate import differentiable_sizes, leading_part
from .._distributions.distances import FLOORS_ALLOWED
from .._distributions.normal import log_normaliser
from .design import Solution
from .moments import Moments, ResidualCov, cov_of_regressors
from .result import Fit
from .solve import Estimate, Layout, Options, noise_floor, yardstick
from .status import Status
from .uncertainty import Sampling

# A unit is twice what rounding leaves, so this is eight of its own standard errors.
_STANDARD_ERRORS = 4


def assemble(
    estimate: Estimate, moments: Moments, residuals: ResidualCov, options: Options, layout: Layout
) -> Fit:
    options, bad_options = options.usable()
    scale = or_one(estimate.scale)
    y_scale = scale[layout.regressors :]
    responses = len(y_scale)
    nobs = carried_by(estimate.nobs, moments.nobs)
    mean = carried_by(estimate.mean, moments.mean * scale)
    operand = moments.cov if moments.wide_rows is None else moments.wide_rows
    solution = with_rule(_solution_tangent, estimate.shortest, operand, operand, scale)
    x_mean, y_mean = jnp.split(mean, [layout.regressors])
    constant = y_mean - apply(solution.coef.T, x_mean) if layout.intercept else y_mean
    residual_cov = residuals(
        gram(estimate.detected.factor.T / y_scale[None]), solution.coef, constant
    )

    variance = carried_by((estimate.spread / scale) ** 2, moments.variance())
    magnitude = carried_by(estimate.scale, scale * safe_sqrt(variance + (mean / scale) ** 2))
    basic = with_rule(_solution_tangent, estimate.basic, operand, operand, scale)
    floor = noise_floor(magnitude, basic.coef, layout, options.rtol)
    detected = differentiable_cholesky(estimate.detected, residual_cov, y_scale)
    spectrum = pad_to(direction_sizes(floor[:, None] * detected.inverse), responses)

    kept_cov = residual_cov
    if estimate.axes is not None:
        spread = (scale * safe_sqrt(variance))[layout.regressors :]
        ratio = yardstick(floor, spread, estimate.freedom, options.resolution) / y_scale
        ratio = jnp.where(estimate.scale[layout.regressors :] > 0, ratio, 1)
        inverse = 1 / ratio
        measured = residual_cov * inverse[:, None] * inverse[None]
        kept_cov = leading_part(measured, estimate.axes, estimate.span.rank)
        kept_cov = kept_cov * ratio[:, None] * ratio[None]
        if options.resolution is not None:
            spectrum = differentiable_sizes(measured, estimate.axes)

    span = differentiable_span(estimate.span, kept_cov, y_scale)
    factor = differentiable_cholesky(estimate.kept, kept_cov, y_scale).factor
    per_row = log_normaliser(span) + span.rank.astype(nobs.dtype)
    null_space = solution.null_space
    if estimate.x_rows is not None and solution.row_space is not None:
        null_space = estimate.x_rows, solution.row_space
    fit = Fit(
        coef=solution.coef.T,
        intercept=constant,
        cov=carried_by(estimate.cov, symmetric(kept_cov) * y_scale[:, None] * y_scale[None]),
        cov_factor=pad_to(factor, responses, responses),
        rank=span.rank,
        x_rank=estimate.x_rank,
        nobs=nobs,
        support=span.support,
        relations=span.relations,
        nll=nobs / 2 * per_row,
        spectrum=carried_by(estimate.spectrum, spectrum),
        status=jnp.where(bad_options, jnp.int32(Status.NONFINITE), estimate.status),
        _null_space=null_space,
        _logpdet=span.logpdet,
        _whitener=span.whitener,
        _floor=lax.stop_gradient(floor),
        _sampling=_sampling(
            estimate, solution.whitener, x_mean, norm(detected.factor.T), options, layout
        ),
    )
    return blank_where(estimate.failed | bad_options, fit)


def _sampling(
    estimate: Estimate,
    whitener: Array,
    x_mean: Array,
    spread: Array,
    options: Options,
    layout: Layout,
) -> Sampling:
    regressors, scale = layout.regressors, or_one(estimate.scale)
    options, cutoffs = lax.stop_gradient((options, layout.cutoffs(options.rtol)))
    # An all-zero column has no scale of its own, and any will do.
    floor = noise_floor(scale, estimate.basic.coef, layout, options.rtol)
    measure = yardstick(floor, estimate.spread[regressors:], estimate.freedom, options.resolution)
    unit = floating = FLOORS_ALLOWED * floor
    if options.resolution is not None:
        unit = jnp.maximum(unit, measure)
    if estimate.axes is not None:
        # The cut lies in the gap between the last direction kept and the first dropped.
        sizes, rank = estimate.axes.sizes, estimate.span.rank
        is_kept = indices(len(sizes), 1) < rank
        dropped = jnp.where(is_kept, 0, sizes).max()
        kept = jnp.where(is_kept, sizes, jnp.inf).min()
        unit = jnp.maximum(unit, measure * jnp.sqrt(dropped * jnp.minimum(kept, 4 * dropped)))
    # Rounded digits average out over the rows; floating-point error need not.
    averaged = or_one(estimate.freedom) ** -0.5
    averaged = jnp.minimum(
        averaged, _STANDARD_ERRORS / jnp.sqrt(or_one(estimate.dof).astype(unit.dtype))
    )
    return Sampling(
        whitener=whitener,
        x_mean=x_mean,
        x_floor=cutoffs[0] * scale[:regressors],
        y_size=estimate.scale[regressors:],
        spread=spread,
        unit=unit,
        slack=jnp.maximum(averaged, floating / unit),
        intercept=layout.intercept,
    )


def _solution_tangent(solution: Solution, d_operand: Any, operand: Any, scale: Array) -> Solution:
    # For the moments G, Θ = Gxx⁺ Gxy moves by Gxx⁺ (dGxy - dGxx Θ), and with the tilt of
    # the null space, to which it stays orthogonal.
    coef, whitener, null_space, row_space = solution
    x_scale, y_scale = jnp.split(scale, [len(coef)])
    scaled = x_scale[:, None] * whitener

    def pushed_by(operand: Any) -> tuple[Array, Array]:
        on_x, on_y = cov_of_regressors(operand, len(coef))
        return on_x(scaled), on_y - on_x(coef * x_scale[:, None] / y_scale[None])

    pushed_whitener, pushed_residuals = jax.jvp(pushed_by, (operand,), (d_operand,))[1]
    motion = span_motion(whitener, null_space, pushed_whitener, x_scale, row_space)
    inside = product(scaled.T, pushed_residuals)
    d_coef = product(whitener, inside) * y_scale[None] + motion.tilt(coef)
    d_row_space = None if row_space is None else motion.tilt(row_space)
    return Solution(d_coef, motion.d_whitener, motion.d_relations, d_row_space)
