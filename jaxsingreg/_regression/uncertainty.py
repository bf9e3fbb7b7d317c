"""The sampling error of linear functions of the coefficients."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import norm, or_one, product, safe_sqrt
from .._core.rank import DOUBTFUL
from .._distributions.tails import f_tail, t_quantile

# A null vector carries the rounding of its own factorisation on top of the data's.
NULL_FLOORS = 8


class Sampling(eqx.Module):
    """What inference needs of the rows, beyond the estimates.

    Attributes
    ----------
    whitener
        `W`, where `W W'` is the pseudo-inverse of the regressors' covariance.
    x_mean, x_floor
        Per regressor: its mean, or zero without an intercept; its rounding.
    y_size, spread
        Per response: its root mean square, and that of its residuals before truncation.
    unit
        The spread that floating point or `resolution` explains, or that `rank` dropped.
    slack
        By how many of its units each response may break a relation, in root mean square.
    """

    whitener: Array
    x_mean: Array
    x_floor: Array
    y_size: Array
    spread: Array
    unit: Array
    slack: Array
    intercept: bool = eqx.field(static=True)

    def whiten(self, functions: Array) -> Array:
        """Rows of weights on `(coef, intercept)`, in coordinates of equal variance."""
        slopes = product(self._centred(functions), self.whitener)
        return jnp.concatenate([slopes, functions[:, -1:] * int(self.intercept)], axis=1)

    def magnitude(self, functions: Array) -> Array:
        """The size of the terms that cancel in `whiten`."""
        absolute = dataclasses.replace(
            self, whitener=jnp.abs(self.whitener), x_mean=-jnp.abs(self.x_mean)
        )
        return absolute.whiten(jnp.abs(functions))

    def null_rows(self, null_space: Array) -> Array:
        """Null vectors `v`, with their intercepts, scaled so that `X v` rounds to at most 1."""
        rows = null_space / or_one(product(jnp.abs(null_space), self.x_floor[:, None]))
        return jnp.concatenate([rows, -product(rows, self.x_mean[:, None])], axis=1)

    def estimable(self, functions: Array, null_space: Array) -> Array:
        """Whether each row gives the same value at all least-squares solutions."""
        # A row a'X meets a null vector in a'Xv, which is at most |a|.
        met = product(self._centred(functions), self.null_rows(null_space)[:, :-1].T)
        return (jnp.abs(met) <= NULL_FLOORS * norm(self.whiten(functions).T)[:, None]).all(1)

    def blurs_intercept(self, cutoff: Array) -> Array:
        """Whether offsets are so large that this precision cannot tell it from the slopes."""
        reach = product(jnp.abs(self.x_mean)[None], jnp.abs(self.whitener))
        return cutoff * norm(reach.T)[0] > 1 / DOUBTFUL[1]

    def _centred(self, functions: Array) -> Array:
        return functions[:, :-1] - functions[:, -1:] * self.x_mean[None]


class Errors(NamedTuple):
    """One fit's sampling error, with its total weight and the degrees of freedom left."""

    sampling: Sampling
    null_space: Array
    nobs: Array
    dof: Array

    def stderr(self, functions: Array, new_draw: bool = False) -> Array:
        """`(p, rows)` standard errors of the functions, or of a new response about them."""
        length = norm(self.sampling.whiten(functions).T)
        if new_draw:
            length = jnp.hypot(length, safe_sqrt(self.nobs))
        known = self.sampling.estimable(functions, self.null_space) & (self.dof > 0)
        error = self.sampling.spread[:, None] * length[None] / jnp.sqrt(or_one(self.dof))
        return jnp.where(known[None], error, jnp.nan)

    def interval(self, centre: Array, stderr: Array, level: Array) -> Array:
        known = ~jnp.isnan(stderr)
        half = t_quantile(level, self.dof) * jnp.where(known, stderr, 0)
        return jnp.where(known[..., None], jnp.stack([centre - half, centre + half], -1), jnp.nan)

    def pvalues(self, values: Array, functions: Array) -> Array:
        """Two-sided t tests that the `(p, rows)` values of the functions are zero."""
        stderr = self.stderr(functions)
        tail = f_tail((values / or_one(stderr)) ** 2, jnp.ones_like(self.dof), self.dof)
        length = norm(self.sampling.whiten(functions).T)
        allowed = (self.sampling.slack * self.sampling.unit)[:, None] * length[None]
        exact = (jnp.abs(values) <= allowed).astype(tail.dtype)
        return jnp.where(stderr > 0, tail, jnp.where(stderr == 0, exact, jnp.nan))
