"""Make a differentiable `Fit` from an estimate's values and the moments of the data.

The derivatives are those of the estimate with both ranks held fixed.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import apply, gram, indices, or_one, pad_to, product, safe_sqrt, symmetric
from .._core.inputs import blank_where
from .._core.rank import direction_sizes
from .._core.span import differentiable_cholesky, differentiable_span, span_motion
from .._core.tangents import carried_by, with_rule
from .._core.truncate import differentiable_sizes, leading_part
from .._distributions.normal import FLOORS_ALLOWED
from .design import Solution
from .moments import Moments, ResidualCov
from .result import Fit
from .solve import Estimate, Layout, Options, noise_floor, yardstick
from .uncertainty import Sampling


def assemble(
    estimate: Estimate, moments: Moments, residuals: ResidualCov, options: Options, layout: Layout
) -> Fit:
    scale = or_one(estimate.scale)
    y_scale = scale[layout.regressors :]
    responses = len(y_scale)
    nobs = carried_by(estimate.nobs, moments.nobs)
    mean = carried_by(estimate.mean, moments.mean * scale)
    solution = with_rule(_solution_tangent, estimate.shortest, moments.cov, scale)
    x_mean, y_mean = jnp.split(mean, [layout.regressors])
    constant = y_mean - apply(solution.coef.T, x_mean) if layout.intercept else y_mean
    residual_cov = residuals(
        gram(estimate.detected.factor.T / y_scale[None]), solution.coef, constant
    )

    variance = carried_by((estimate.spread / scale) ** 2, jnp.diagonal(moments.cov))
    magnitude = carried_by(estimate.scale, scale * safe_sqrt(variance + (mean / scale) ** 2))
    basic = with_rule(_solution_tangent, estimate.basic, moments.cov, scale)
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
    per_row = span.rank.astype(nobs.dtype) * math.log(2 * math.pi * math.e) + span.logpdet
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
        coef_null_space=solution.null_space,
        nll=nobs / 2 * per_row,
        spectrum=carried_by(estimate.spectrum, spectrum),
        status=estimate.status,
        _logpdet=span.logpdet,
        _whitener=span.whitener,
        _floor=lax.stop_gradient(floor),
        _sampling=_sampling(estimate, solution.whitener, x_mean, options, layout),
    )
    return blank_where(estimate.failed, fit)


def _sampling(
    estimate: Estimate, whitener: Array, x_mean: Array, options: Options, layout: Layout
) -> Sampling:
    regressors, scale = layout.regressors, or_one(estimate.scale)
    options, cutoffs = lax.stop_gradient((options, layout.cutoffs(options.rtol)))
    # An all-zero column has no scale of its own, and any will do.
    floor = noise_floor(scale, estimate.basic.coef, layout, options.rtol)
    measure = yardstick(floor, estimate.spread[regressors:], estimate.freedom, options.resolution)
    unit = FLOORS_ALLOWED * floor
    rounding = jnp.zeros_like(floor)
    if options.resolution is not None:
        rounding = jnp.where(options.resolution > 0, measure, 0)
    if estimate.axes is not None:
        # The cut lies in the gap between the last direction kept and the first dropped.
        sizes, rank = estimate.axes.sizes, estimate.span.rank
        is_kept = indices(len(sizes), 1) < rank
        dropped = jnp.where(is_kept, 0, sizes).max()
        kept = jnp.where(is_kept, sizes, jnp.inf).min()
        unit = jnp.maximum(unit, measure * jnp.sqrt(dropped * jnp.minimum(kept, 4 * dropped)))
    return Sampling(
        whitener=pad_to(whitener, regressors, regressors),
        x_mean=x_mean,
        x_floor=cutoffs[0] * scale[:regressors],
        rounding=rounding,
        unit=jnp.maximum(unit, rounding),
        slack=1 / jnp.sqrt(or_one(estimate.freedom)),
        intercept=layout.intercept,
    )


def _solution_tangent(solution: Solution, d_cov: Array, scale: Array) -> Solution:
    # For the moments G, Θ = Gxx⁺ Gxy moves by Gxx⁺ (dGxy - dGxx Θ), and with the tilt of
    # the null space, to which it stays orthogonal.
    coef, whitener, null_space = solution
    x_scale, y_scale = jnp.split(scale, [len(coef)])
    d_xx, d_xy = jnp.split(d_cov[: len(coef)], [len(coef)], axis=1)
    motion = span_motion(whitener, null_space, d_xx, x_scale)
    pushed = d_xy - product(d_xx, coef * x_scale[:, None] / y_scale[None])
    inside = product((x_scale[:, None] * whitener).T, pushed)
    d_coef = product(whitener, inside) * y_scale[None] + product(motion.tilt, coef)
    return Solution(d_coef, motion.d_whitener, motion.d_relations)
