"""The first two moments of the rows: the carrier of every derivative of a fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import or_one, product, symmetric


class Moments(NamedTuple):
    """Weighted moments of `z = ([x y] - centre) / scale`, for a frozen centre and scale.

    Without an intercept `mean` is zero and `cov` is taken about zero.
    """

    nobs: Array
    mean: Array
    cov: Array


def row_moments(
    x: Array, y: Array, weights: Array | None, centre: Array, scale: Array, intercept: bool
) -> Moments:
    split = [x.shape[1]]
    parts = zip((x, y), jnp.split(centre, split), jnp.split(scale, split), strict=True)
    z = jnp.concatenate([(a - c[None]) / or_one(s)[None] for a, c, s in parts], axis=1)
    finite = jnp.isfinite(z)
    if weights is None:
        nobs, share = jnp.asarray(len(z), z.dtype), None
    else:
        weights = jnp.where(finite.all(1) & jnp.isfinite(weights), weights, 0)
        nobs = weights.sum()
        share = (weights / or_one(nobs))[:, None]
    z = jnp.where(finite, z, 0)
    second = _second_moment(z, share)
    if not intercept:
        return Moments(nobs, jnp.zeros_like(centre), second)
    mean = z.mean(0) if share is None else (share * z).sum(0)
    return Moments(nobs, mean, second - jnp.outer(mean, mean))


@jax.custom_jvp
def _second_moment(z: Array, share: Array | None) -> Array:
    return product(z.T, z / len(z) if share is None else share * z)


@_second_moment.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By symmetry one pass over the rows does, where autodiff would make two.
    (z, share), (dz, d_share) = primals, tangents
    if share is None:
        half = product(z.T, dz) * (2 / len(z))
    else:
        half = product(z.T, 2 * share * dz + d_share * z)
    return _second_moment(z, share), symmetric(half)
