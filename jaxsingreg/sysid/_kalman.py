"""The Kalman filter of a record, and its steady state."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import apply, finite_or_zero, indices, or_one, product, safe_sqrt
from .._core.inputs import blank_where, cast
from .._core.rank import CUTOFF_IN_EPS
from .._core.results import describe, each_member
from .._distributions.distances import FLOORS_ALLOWED
from .._distributions.normal import LOG_2PI
from ._dynamics import Parameters, forcing, spreads, step_product
from ._gains import Errors, gains, log_spread

# Rounding is estimated only roughly, so an innovation may exceed it by this factor.
_MOST_DRIFT = 1000


class Filtered(eqx.Module):
    """What the Kalman filter makes of a record of `T` samples.

    Attributes
    ----------
    states, state_cov
        The mean and covariance of `x[k]` given the outputs up to `y[k]`.
    predicted_states, predicted_cov
        The same given the outputs up to `y[k-1]`.
    next_state, next_cov
        The prediction of `x[T]`. Pass them as `x0` and `x0_cov` to go on with more data.
    innovations, innovation_cov
        `y[k]` less its one-step prediction, NaN where it is missing, and the covariance.
    rank
        The rank of the covariance of the innovations observed at each step.
    on_support
        Whether each step obeys the model's exact relations.
    determined
        False from the step at which an unstable model has amplified the record's rounding
        enough to show in a state taken as known. The filter then counts that error in its
        covariances, and goes on to correct it.
    nll
        The negative log density of the whole record on its support, and `+inf` off it. It
        is NaN unless every step is `determined`, as the last bit of the data would decide it.
    conditional_nll
        The sum over the steps of that of `y[k]` given the past, which is what `Fit.nll`
        measures. It differs from `nll` only if exact relations involve the past.
    """

    states: Float[Array, "*batch T n"]
    state_cov: Float[Array, "*batch T n n"]
    predicted_states: Float[Array, "*batch T n"]
    predicted_cov: Float[Array, "*batch T n n"]
    next_state: Float[Array, "*batch n"]
    next_cov: Float[Array, "*batch n n"]
    innovations: Float[Array, "*batch T p"]
    innovation_cov: Float[Array, "*batch T p p"]
    rank: Int[Array, "*batch T"]
    on_support: Bool[Array, "*batch T"]
    determined: Bool[Array, "*batch T"]
    nll: Float[Array, "*batch"]
    conditional_nll: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(
            self, "nll", "conditional_nll", "determined", "rank", "states", "innovations"
        )


class Innovations(eqx.Module):
    """The steady-state filter `x[k+1] = A x[k] + B u[k] + gain @ e[k]`.

    It unpacks as `gain, cov`.

    Attributes
    ----------
    gain, cov
        The gain, and the covariance of the innovations `e`.
    state_cov
        The covariance of the error of the predicted state.
    converged
        Whether a steady state was reached. If not, the rest is NaN.
    """

    gain: Float[Array, "*batch n p"]
    cov: Float[Array, "*batch p p"]
    state_cov: Float[Array, "*batch n n"]
    converged: Bool[Array, "*batch"]

    def __iter__(self) -> Iterator[Array]:
        return iter((self.gain, self.cov))

    def __repr__(self) -> str:
        return describe(self, "converged", "gain", "cov", "state_cov")


def recursion_cutoff(cutoff: float) -> float:
    """The relative size of rounding in a recursion, where it outlives the step that made it."""
    return cutoff**0.75


def _any_nonfinite(tree: Any) -> Array:
    return ~jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _errors(
    model: Parameters, level: Array, states: Array, outputs: Array, resolution: Array, cutoff: float
) -> Errors:
    """The errors of a record whose states and outputs are made of terms of these sizes."""
    eps, loose = cutoff / CUTOFF_IN_EPS, recursion_cutoff(cutoff)
    rounding = jnp.concatenate([eps * states, eps * outputs + resolution / 12**0.5])
    least = loose * (outputs + apply(jnp.abs(lax.stop_gradient(model.C)), states))
    # A state of lagged signals is copied, not computed.
    computed = jnp.where(model.memory.any(), 0, loose * states)
    return Errors(jnp.where(level > 0, level, least), computed, rounding)


@functools.partial(jax.jit, static_argnums=(7, 8))
def run_filter(
    model: Parameters,
    outputs: Array,
    inputs: Array,
    x0: Array,
    x0_factor: Array,
    resolution: Array,
    rtol: Array,
    cutoff: float,
    dtype: np.dtype,
) -> Filtered:
    given = cast((model, inputs, x0, x0_factor.T, resolution, rtol), dtype)
    failed = _any_nonfinite(given) | jnp.isinf(outputs).any()
    observed = ~jnp.isnan(outputs)
    model, inputs, x0, start, resolution, rtol = finite_or_zero(given)
    outputs = finite_or_zero(cast(outputs, dtype))
    p, n = model.C.shape

    drive, direct = forcing(model, inputs)
    response = jnp.where(observed, outputs - direct, 0)

    def advance(state: Array, now: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        gain, drive, response = now
        # The gain is zero on missing outputs, so their innovations do no harm.
        moved = step_product(gain, response - step_product(model.C, state))
        later = step_product(model.A, state) + drive + moved[:n]
        return later, (state, state + moved[n + p :])

    def track(gain: Array) -> tuple[Array, tuple[Array, ...]]:
        return lax.scan(advance, x0, (gain, drive, response))

    # A covariance hides spreads below sqrt(eps) of its own, so the support is that thick.
    level = math.sqrt(cutoff) * spreads(model, start)[1] + resolution
    sizes = jnp.abs(drive).max(0) + jnp.abs(x0), (jnp.abs(outputs) + jnp.abs(direct)).max(0)
    errors = _errors(model, level, *lax.stop_gradient((*sizes, resolution)), cutoff)
    found = gains(model, start, observed, errors, rtol, None, track)
    steps, each = found.steps, jax.vmap(apply)
    last, (predicted, states) = found.outcome
    innovations = jnp.where(observed, response - product(predicted, model.C.T), 0)

    terms = jnp.abs(outputs) + jnp.abs(direct)
    terms += product(jnp.abs(predicted), jnp.abs(model.C).T)
    rounding = recursion_cutoff(cutoff) * terms.max(0)
    excess = jnp.where(level > 0, rounding / or_one(level), 0).max()
    slack = jnp.where(level[None] > 0, safe_sqrt(found.slack), 0) * (1 + excess) + rounding[None]
    broken = jnp.abs(innovations - each(steps.gain[:, n : n + p], innovations))
    on_support = ~(observed & ~found.used & (broken > FLOORS_ALLOWED * slack)).any(1)

    squares = jnp.square(each(jnp.swapaxes(steps.whitener, 1, 2), innovations)).sum(1)
    # Rounding explains only so much of an innovation: the rest comes from a wrong start.
    admitted = found.admitted > 0
    on_support &= ~(admitted & (squares > jnp.square(_MOST_DRIFT * (1 + found.admitted))))
    time = indices(len(admitted), 1)
    determined = time < jnp.where(admitted, time, len(time)).min()

    rank = found.used.sum(1, jnp.int32)
    kept = (rank.sum().astype(dtype) * LOG_2PI + squares.sum()) / 2 + log_spread(steps.whitener)
    kept += jnp.where(determined[-1], 0, jnp.nan)
    nll, conditional_nll = jnp.where(on_support.all(), kept + found.log_volumes, jnp.inf)
    result = Filtered(
        states=states,
        state_cov=steps.state_cov,
        predicted_states=predicted,
        predicted_cov=steps.prior_cov,
        next_state=last,
        next_cov=steps.last_cov,
        innovations=jnp.where(observed, innovations, jnp.nan),
        innovation_cov=steps.output_cov,
        rank=rank,
        on_support=on_support & ~failed,
        determined=determined & ~failed,
        nll=nll,
        conditional_nll=conditional_nll,
    )
    return blank_where(failed, result)


@functools.partial(jax.jit, static_argnums=2)
def steady_state(model: Parameters, rtol: Array, max_steps: int) -> Innovations:
    def single(model: Parameters) -> Innovations:
        failed, model = _any_nonfinite(model), finite_or_zero(model)
        p, n = model.C.shape
        states, outputs = spreads(model, jnp.zeros_like(model.A))
        # From an uncertain start the recursion finds the stable filter, not just any.
        start, observed = jnp.diag(states), jnp.ones((1, p), bool)
        cutoff = cast(rtol, states.dtype)
        errors = Errors(outputs, jnp.zeros_like(states))
        found = gains(model, start, observed, errors, cutoff, max_steps, lambda g: g[0, :n])
        # A covariance that has overflowed stops changing too.
        steps, converged = found.steps, found.settled & ~failed & ~_any_nonfinite(found.steps)
        result = Innovations(found.outcome, steps.output_cov[0], steps.prior_cov[0], converged)
        return blank_where(~converged, result)

    return each_member(single, model, model.A.ndim - 2)
