"""Restrictions on the coefficients, restated as conditions on a step along the support.

With `F` the fit's covariance factor and `W` its design's whitener, the coefficients that
keep every exact relation are `coef + F Z W'`, plus null rows of the design. Their residual
covariance is `F (I + Z Z') F'`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import apply, norm, pad_to, product
from .._regression.result import Fit
from .._regression.uncertainty import NULL_FLOORS
from .conditions import sort_conditions


class Restated(NamedTuple):
    """The orthonormal conditions `rows @ Z.ravel() = target`, and the way back from `Z`.

    Coefficients are `(p, n + 1)`, with the intercept last, and `Z` has the same shape.

    Attributes
    ----------
    df
        The number of conditions. Further rows are zero.
    agrees
        Whether some coefficients meet all restrictions and keep the exact relations.
    known
        Which coefficients the data and the restrictions determine together.
    noise, unit, whitener
        `F / unit`, each response's unit of rounding, and `W`.
    exact_rows, exact_gap
        The restrictions as orthonormal conditions on `noise @ Z`, which may leave the
        support by rounding.
    given, given_gap, null_step
        The restrictions as conditions on the change of the coefficients, and how null
        rows of the design make up what a change leaves of each.
    """

    rows: Array
    target: Array
    df: Array
    agrees: Array
    known: Array
    noise: Array
    unit: Array
    whitener: Array
    exact_rows: Array
    exact_gap: Array
    given: Array
    given_gap: Array
    null_step: Array

    def change(self, step: Array) -> Array:
        """The change of the coefficients for `Z = step`. It meets the restrictions exactly."""
        moved = product(self.noise, step)
        # Rounded data break a relation a little, and the restrictions prevail.
        left = self.exact_gap - apply(self.exact_rows, moved.ravel())
        moved += apply(self.exact_rows.T, left).reshape(moved.shape)
        change = product(self.unit[:, None] * moved, self.whitener.T)
        left = self.given_gap - apply(self.given, change.ravel())
        return change + apply(self.null_step, left).reshape(change.shape)


def restate(fit: Fit, given: Array, values: Array, cutoff: Array, of_values: Array) -> Restated:
    """Restate `(k, p, n + 1)` restrictions, given the relative rounding of both sides."""
    count, regressors = len(given), fit.coef.shape[1]
    whitener = pad_to(fit._sampling.whitener, regressors, regressors)
    sampling = dataclasses.replace(fit._sampling, whitener=whitener)
    unit, noise = sampling.unit, fit.cov_factor / sampling.unit[:, None]
    coef = jnp.concatenate([fit.coef, fit.intercept[:, None]], axis=1).ravel()
    flat, functions = given.reshape(count, -1), given.reshape(-1, given.shape[-1])
    gap = (values - apply(flat, coef))[:, None]
    error = (of_values * jnp.abs(values) + cutoff * apply(jnp.abs(flat), jnp.abs(coef)))[:, None]

    def in_units(per_equation: Array) -> Array:
        shape = (count, len(unit), per_equation.shape[-1])
        return (per_equation.reshape(shape) * unit[None, :, None]).reshape(count, -1)

    rows, size = in_units(sampling.whiten(functions)), in_units(sampling.magnitude(functions))

    # Restrictions that only choose among least-squares solutions bind nothing.
    null_rows = sampling.null_rows(fit.coef_null_space)
    reach = in_units(product(functions, null_rows.T))
    reach_size = in_units(product(jnp.abs(functions), jnp.abs(null_rows.T)))
    choices = sort_conditions(reach, NULL_FLOORS * norm(rows.T) + cutoff * norm(reach_size.T))
    chosen = product(
        product(choices.binding, reach).reshape(len(functions), len(null_rows)), null_rows
    )
    null_step = product(in_units(chosen).T, choices.binding)
    open_square = jnp.square(null_rows).sum(0)[None]
    chosen_square = jnp.square(chosen).reshape(given.shape).sum(0)
    eye = jnp.eye(given.shape[-1], dtype=given.dtype)
    known = chosen_square >= open_square * (1 - cutoff**0.5)
    known |= sampling.estimable(eye, fit.coef_null_space)[None]

    mix = choices.repeats
    mixed_size = product(jnp.abs(mix), size)
    distinct = sort_conditions(product(mix, rows), cutoff * norm(mixed_size.T))
    agrees = distinct.agree(product(mix, gap), product(jnp.abs(mix), error))
    mix, mix_size = product(distinct.binding, mix), product(jnp.abs(distinct.binding), jnp.abs(mix))
    exact_rows, exact_gap = product(mix, rows), product(mix, gap)

    def on_support(rows: Array, noise: Array) -> Array:
        return jax.vmap(product, (None, 0))(noise.T, rows.reshape(given.shape)).reshape(count, -1)

    rounding = cutoff * norm(on_support(product(mix_size, size), jnp.abs(noise)).T)
    rows = on_support(exact_rows, noise)
    binding = sort_conditions(rows, 1 + rounding)
    slack = norm((exact_rows * jnp.repeat(sampling.slack, given.shape[-1])[None]).T) + rounding
    agrees &= binding.agree(exact_gap, slack[:, None] + product(mix_size, error))
    return Restated(
        rows=product(binding.binding, rows),
        target=product(binding.binding, exact_gap)[:, 0],
        df=binding.rank,
        agrees=agrees,
        known=known,
        noise=noise,
        unit=unit,
        whitener=sampling.whiten(eye),
        exact_rows=exact_rows,
        exact_gap=exact_gap[:, 0],
        given=flat,
        given_gap=gap[:, 0],
        null_step=null_step,
    )
