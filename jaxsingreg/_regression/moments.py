"""The first two moments of the rows: the carriers of every derivative of a fit."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import finite_or_zero, or_one, product, symmetric
from .._core.tangents import carried_by, with_rule


class Moments(NamedTuple):
    """Weighted moments of `([x y] - centre) / scale`, for a frozen centre and scale.

    Without an intercept `mean` is zero and `cov` is taken about zero.
    """

    nobs: Array
    mean: Array
    cov: Array


class ResidualCov(Protocol):
    def __call__(self, value: Array, coef: Array, constant: Array, /) -> Array:
        """Make `value`, the residual covariance over `outer(y_scale, y_scale)`, a carrier.

        `coef`, which is `(n, p)`, and `constant` are the least-squares solution. There the
        covariance is stationary, so their own tangents are ignored.
        """
        ...


def row_moments(
    x: Array, y: Array, weights: Array | None, centre: Array, scale: Array, intercept: bool
) -> tuple[Moments, ResidualCov]:
    scale = or_one(scale)
    z = (jnp.concatenate([x, y], axis=1) - centre[None]) / scale[None]
    if weights is None:
        nobs, share = jnp.asarray(len(x), x.dtype), None
    else:
        usable = jnp.isfinite(z).all(1) & jnp.isfinite(weights)
        x, y, z = (jnp.where(usable[:, None], a, 0) for a in (x, y, z))
        weights = jnp.where(usable, weights, 0)
        nobs = weights.sum()
        share = (weights / or_one(nobs))[:, None]
    z = finite_or_zero(z)
    weighted = z / len(z) if share is None else share * z
    mean = jnp.zeros_like(centre)
    if intercept:
        # The centre is the mean, so only its derivatives are left.
        mean = carried_by(mean, weighted.sum(0))
    cov = symmetric(product(z.T, weighted)) - jnp.outer(mean, mean)

    def residual_cov(value: Array, coef: Array, constant: Array) -> Array:
        rows = (x, y, share)
        return with_rule(_residual_tangent, value, rows, rows, coef, constant, scale[len(coef) :])

    return Moments(nobs, mean, cov), residual_cov


def _residual_tangent(
    _value: Array, d_rows: Any, rows: Any, coef: Array, constant: Array, scale: Array
) -> Array:
    # The same follows from `Moments.cov`, but this is the gradient of the likelihood: in
    # reverse the residuals are its only temporary, and the products write the results.
    (x, y, share), (dx, dy, d_share) = rows, d_rows
    scaled = (y - _fitted(x, coef) - constant[None]) * (1 / scale)[None]
    residuals = finite_or_zero(scaled)
    weighted, factor = (residuals, 2 / len(x)) if share is None else (share * residuals, 2)
    half = product(weighted.T, dy) - product(product(weighted.T, dx), coef)
    half *= (factor / scale)[None]
    if share is not None:
        half += product(residuals.T, d_share * residuals)
    return symmetric(half)


@jax.custom_jvp
def _fitted(x: Array, coef: Array) -> Array:
    """`x @ coef`, whose derivatives stay finite in a failed member."""
    return product(x, coef)


@_fitted.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, coef), (dx, d_coef) = primals, tangents
    return _fitted(x, coef), product(dx, coef) + product(finite_or_zero(x), d_coef)
