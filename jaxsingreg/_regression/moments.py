"""The first two moments of the rows: the carriers of every derivative of a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import finite_or_zero, gram, or_one, product, symmetric
from .._core.tangents import carried_by, with_rule


class Moments(NamedTuple):
    """Weighted moments of `([x y] - centre) / scale`, for a frozen centre and scale.

    Without an intercept `mean` is zero and `cov` is taken about zero. If the rows are
    fewer than the columns, `wide_rows` has two factors of `cov` that are smaller than it.
    """

    nobs: Array
    mean: Array
    cov: Array
    wide_rows: tuple[Array, Array] | None = None

    def variance(self) -> Array:
        if self.wide_rows is None:
            return jnp.diagonal(self.cov)
        return (self.wide_rows[0] * self.wide_rows[1]).sum(0)


def cov_of_regressors(operand: Any, count: int) -> tuple[Callable[[Array], Array], Array]:
    """The product with `cov_xx`, and `cov_xy`, given `Moments.cov` or `Moments.wide_rows`."""
    if not isinstance(operand, tuple):
        return lambda a: product(operand[:count, :count], a), operand[:count, count:]
    left, (x, y) = operand[0][:, :count].T, jnp.split(operand[1], [count], axis=1)
    return lambda a: product(left, product(x, a)), product(left, y)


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
    cov = _second_moment(z, share) - jnp.outer(mean, mean)
    wide_rows = (z - mean[None], weighted) if len(z) < z.shape[1] else None

    def residual_cov(value: Array, coef: Array, constant: Array) -> Array:
        rows = (x, y, share)
        return with_rule(_residual_tangent, value, rows, rows, coef, constant, scale[len(coef) :])

    return Moments(nobs, mean, cov, wide_rows), residual_cov


@jax.custom_jvp
def _second_moment(z: Array, share: Array | None) -> Array:
    return gram(z) / len(z) if share is None else symmetric(product(z.T, share * z))


@_second_moment.defjvp
def _(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    # By symmetry, one product with the rows does the work of two.
    (z, share), (dz, d_share) = primals, tangents
    if share is None:
        return _second_moment(z, share), symmetric(product(z.T, dz)) * (2 / len(z))
    return _second_moment(z, share), symmetric(product(z.T, 2 * share * dz + d_share * z))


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
