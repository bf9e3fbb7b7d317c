"""Kalman gains when some outputs follow exactly from the others and from the past.

The first filter leaves such outputs out. That is exact, but unstable wherever the
outputs it keeps have a zero outside the unit circle. So a second filter treats the
record as carrying infinitesimal white errors, and reads them from the exact relations.
Its innovations have full rank. Run three ways, it gives:

0. a stable gain, with errors in proportion to each output's scale;
1. with unit errors, the volume of the record's support over the outputs kept;
2. with unit errors and no dynamics, the same volume for each step alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._core.arithmetic import or_one, pad_to
from .._core.tangents import carried_by
from ._dynamics import Parameters
from ._riccati import Steps, System, corrected, differentiable, output_rows, recurse


class Gains(NamedTuple):
    """The steps of the first filter, and what the second adds.

    Attributes
    ----------
    outcome
        What the caller made of the stable gain, which on the support acts as `steps.gain`.
    slack
        `(T, p)`: the variance that errors of size `level` leave in the exact relations.
    log_volumes
        For the whole record, and summed over the steps.
    """

    steps: Steps
    used: Array
    outcome: Any
    slack: Array
    log_volumes: Array
    settled: Array


def gains(
    model: Parameters,
    start: Array,
    observed: Array,
    level: Array,
    rtol: Array,
    limit: int | None,
    use: Callable[[Array], Any],
) -> Gains:
    """Run both filters over the `(T, p)` pattern `observed`, or to a steady state.

    `use` is handed the stable gains, which are too large to copy out.
    """
    n, steady = len(model.A), limit is not None
    transition = jnp.concatenate([model.A, model.C, jnp.eye(n, dtype=model.A.dtype)])
    system = System(transition, pad_to(model.cov_factor, len(transition)), start)
    values, used, settled = recurse(system, observed, rtol, limit)
    implied = observed & ~used

    def regular() -> Gains:
        steps = differentiable(values, system, None, steady)
        nothing = jnp.zeros_like(level, shape=used.shape), jnp.zeros_like(level, shape=2)
        return Gains(steps, used, use(steps.gain), *nothing, settled)

    def singular() -> Gains:
        errors = _error_systems(model, transition, or_one(level))
        second = jax.vmap(
            lambda each: recurse(each._replace(feedback=values.gain), implied, None, limit)
        )(errors)
        steps = differentiable(values, system, second.steps.gain[0], steady)
        found = jax.vmap(
            lambda own, each: differentiable(own, each._replace(feedback=steps.gain), None, steady)
        )(second.steps, errors)
        return Gains(
            steps=steps,
            used=used,
            outcome=use(jax.vmap(corrected)(steps.gain, found.gain[0])),
            slack=lax.stop_gradient(jnp.diagonal(found.output_cov[0], axis1=1, axis2=2)),
            log_volumes=jax.vmap(log_spread)(found.whitener[1:]),
            settled=settled & second.settled[0],
        )

    result = lax.cond(_in_any_member(implied.any()), singular, regular)
    # Only their derivatives depend on the branch, and values that pass through are copied.
    return result._replace(steps=carried_by(values, result.steps))


def log_spread(whiteners: Array) -> Array:
    """Half the sum of the log determinants of the covariances whitened."""
    return -jnp.log(or_one(jnp.abs(jnp.diagonal(whiteners, axis1=1, axis2=2)))).sum()


def _error_systems(model: Parameters, transition: Array, level: Array) -> System:
    """The three ways to run the second filter, still without the first one's gains."""
    p, n = model.C.shape
    direct = output_rows(jnp.eye(len(transition), dtype=level.dtype), p).T
    # A state of lagged outputs stores them as they were read, errors included.
    stored = (direct + pad_to(model.memory, len(transition))) * level[None]
    return System(
        transition=jnp.stack([transition, transition, jnp.zeros_like(transition)]),
        noise=jnp.stack([stored, direct, direct]),
        start=jnp.zeros_like(transition, shape=(3, n, n)),
        level=jnp.ones_like(level, shape=(3, p)).at[0].set(level),
    )


# Under vmap a condition that varies runs both branches, so ask it of the whole batch.
@custom_vmap
def _in_any_member(flag: Array) -> Array:
    return flag


@_in_any_member.def_vmap
def _(_size: int, _batched: list[Any], flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any()), False
