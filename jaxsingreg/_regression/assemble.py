"""Make a differentiable `Fit` from an estimate's values and the moments of the data.

The derivatives are those of the estimate with both ranks held fixed.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import apply, or_one, pad_to, product, safe_sqrt, symmetric
from .._core.inputs import blank_where
from .._core.span import differentiable_cholesky, differentiable_span, span_motion
from .._core.tangents import carried_by, with_rule
from .._core.truncate import differentiable_sizes, leading_part
from .design import Solution
from .moments import Moments
from .result import Fit
from .solve import Estimate, Layout, Options, noise_floor, yardstick


def assemble(estimate: Estimate, moments: Moments, options: Options, layout: Layout) -> Fit:
    split = [layout.regressors]
    scale = or_one(estimate.scale)
    y_scale = scale[layout.regressors :]
    responses = len(y_scale)
    nobs = carried_by(estimate.nobs, moments.nobs)
    mean = carried_by(estimate.mean, moments.mean * scale)
    solution, residual_cov = _regress(estimate.shortest, moments.cov, scale)

    variance = carried_by((estimate.spread / scale) ** 2, jnp.diagonal(moments.cov))
    magnitude = carried_by(estimate.scale, scale * safe_sqrt(variance + (mean / scale) ** 2))
    basic, _ = _regress(estimate.basic, moments.cov, scale)
    floor = noise_floor(magnitude, basic.coef, layout, options.rtol)
    spectrum = _pivot_spectrum(estimate, residual_cov, floor, y_scale)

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
    factor, _ = differentiable_cholesky(estimate.kept, kept_cov, y_scale)
    x_mean, y_mean = jnp.split(mean, split)
    constant = y_mean - apply(solution.coef.T, x_mean) if layout.intercept else y_mean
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
        spectrum=spectrum,
        status=estimate.status,
        _logpdet=span.logpdet,
        _whitener=span.whitener,
        _floor=lax.stop_gradient(floor),
    )
    return blank_where(estimate.failed, fit)


def _regress(solution: Solution, cov: Array, scale: Array) -> tuple[Solution, Array]:
    """`solution` as a function of the carrier `cov`, and the residuals' own carrier."""
    responses = solution.coef.shape[1]
    placeholder = jnp.zeros_like(cov[-responses:, -responses:])
    return with_rule(_regress_tangent, (solution, placeholder), cov, scale)


def _regress_tangent(
    value: tuple[Solution, Array], d_cov: Array, scale: Array
) -> tuple[Solution, Array]:
    # With G the moments and T = [-Θ; I], the residual covariance is T'GT, and stationary
    # in Θ. Differentiating Θ = Gxx⁺ Gxy gives Gxx⁺ (dG T)x, plus the tilt of the null space.
    coef, whitener, null_space = value[0]
    regressors, responses = coef.shape
    x_scale, y_scale = jnp.split(scale, [regressors])
    to_residuals = jnp.concatenate(
        [-coef * x_scale[:, None] / y_scale[None], jnp.eye(responses, dtype=coef.dtype)]
    )
    pushed = product(d_cov, to_residuals)
    motion = span_motion(whitener, null_space, d_cov[:regressors, :regressors], x_scale)
    inside = product((x_scale[:, None] * whitener).T, pushed[:regressors])
    d_coef = product(whitener, inside) * y_scale[None] + product(motion.tilt, coef)
    d_solution = Solution(d_coef, motion.d_whitener, motion.d_relations)
    return d_solution, symmetric(product(to_residuals.T, pushed))


def _pivot_spectrum(estimate: Estimate, cov: Array, floor: Array, scale: Array) -> Array:
    """Each pivot over its floor. Those below the cutoff are rounding, and constant."""
    _, growth = differentiable_cholesky(estimate.detected, cov, scale)
    place = jnp.arange(len(floor), dtype=jnp.int32)
    floor = jnp.where(estimate.position[None] == place[:, None], floor[None], 0).sum(1)
    counted = pad_to((estimate.detected.factor != 0).any(0), len(floor))
    floor = jnp.where(counted, floor, 1)
    change = jnp.exp(pad_to(growth, len(floor))) / (floor / lax.stop_gradient(floor))
    return carried_by(estimate.spectrum, estimate.spectrum * change)
