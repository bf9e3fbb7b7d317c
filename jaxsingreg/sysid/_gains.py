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

from .._core.arithmetic import diagonal, gram, or_one, pad_to
from .._core.batching import broadcast_lanes, in_any_member, run_kernel, where_needed
from .._core.factor import in_lanes
from .._core.tangents import carried_by
from ._drift import Drift, drift
from ._dynamics import Parameters
from ._riccati import Steps, System, corrected, matrices_of, step
from ._sensitivity import differentiable
from ._shortcut import shortcut
from ._walk import Taken, walk

_CPU_CHUNK = 64


class Errors(NamedTuple):
    """How far a record may be from exact.

    Attributes
    ----------
    outputs, states
        The errors that the second filter allows in each.
    rounding
        Those to expect in the next state and then the outputs, if they are to be followed.
    """

    outputs: Array
    states: Array
    rounding: Array | None = None


class Gains(NamedTuple):
    """The steps of the first filter, and what the second adds.

    Attributes
    ----------
    admitted
        `(T,)`, as in `Drift`.
    outcome
        What the caller made of the stable gain, which on the support acts as `steps.gain`.
    slack
        `(T, p)`: the variance that the errors allowed leave in the exact relations.
    log_volumes
        For the whole record, and summed over the steps.
    """

    steps: Steps
    used: Array
    admitted: Array
    outcome: Any
    slack: Array
    log_volumes: Array
    settled: Array


def gains(
    model: Parameters,
    start: Array,
    observed: Array,
    errors: Errors,
    rtol: Array,
    limit: int | None,
    use: Callable[[Array], Any],
) -> Gains:
    """Run both filters over the `(T, p)` pattern `observed`, or to a steady state.

    `use` is handed the stable gains, which are too large to copy out. With a `limit`, one
    step is repeated at most that often, and the result is its fixed point.
    """
    n, steady = len(model.A), limit is not None
    transition = jnp.concatenate([model.A, model.C, jnp.eye(n, dtype=model.A.dtype)])
    system = System(transition, pad_to(model.cov_factor, len(transition)), start)
    values, used, admitted, settled = _first_filter(system, observed, errors.rounding, rtol, limit)
    implied = observed & ~used

    def regular() -> Gains:
        steps = differentiable(values, system, None, steady)
        nothing = jnp.zeros_like(start, shape=used.shape), jnp.zeros_like(start, shape=2)
        return Gains(steps, used, admitted, use(steps.gain), *nothing, settled)

    def singular() -> Gains:
        systems = _error_systems(model, transition, errors)
        second = _second_filter(systems, values.gain, implied, limit)
        steps = differentiable(values, system, second.steps.gain[0], steady)
        found = jax.vmap(
            lambda own, each: differentiable(own, each._replace(feedback=steps.gain), None, steady)
        )(second.steps, systems)
        stable = carried_by(second.gain, jax.vmap(corrected)(steps.gain, found.gain[0]))
        volumes = carried_by(second.log_volumes, jax.vmap(log_spread)(found.whitener[1:]))
        return Gains(
            steps, used, admitted, use(stable), second.slack, volumes, settled & second.settled
        )

    result = lax.cond(in_any_member(implied.any()), singular, regular)
    # Only their derivatives depend on the branch, and values that pass through are copied.
    return result._replace(steps=carried_by(values, result.steps))


def log_spread(whiteners: Array) -> Array:
    """Half the sum of the log determinants of the covariances whitened."""
    return -jnp.log(or_one(jnp.abs(jnp.diagonal(whiteners, axis1=1, axis2=2)))).sum((0, -1))


def _first_filter(
    system: System, observed: Array, rounding: Array | None, rtol: Array, limit: int | None
) -> tuple[Steps, Array, Array, Array]:
    """The steps, the outputs they used, the rounding they admitted, and whether they settled."""

    def kernel(*args: Any) -> tuple[Steps, Array, Array, Array]:
        system, observed, rounding, rtol = broadcast_lanes(jax.tree.map(in_lanes, args))
        nothing = jnp.zeros_like(system.start), jnp.zeros_like(rtol)
        transition, noise = system.transition, system.noise
        by_cholesky = shortcut(transition, noise, rtol)

        def careful(state: tuple[Array, Array], observed: Array) -> Taken:
            (found, used), factor, settled, easy = step(transition, noise, state[0], observed, rtol)
            moved = Drift(factor, *nothing, jnp.ones_like(settled))
            if rounding is not None:
                moved = where_needed(
                    (factor == 0).all(1).any(0),
                    lambda: drift(transition, rounding, found, observed & ~used, factor, state[1]),
                    moved,
                )
            return Taken((found, used, moved.admitted), moved[:2], settled & moved.settled, easy)

        def quick(state: tuple[Array, Array], observed: Array) -> Taken:
            found, factor, settled, easy = by_cholesky(state[0], observed)
            return Taken((*found, nothing[1]), (factor, nothing[0]), settled, easy)

        start = system.start, nothing[0]
        (steps, used, admitted), (last, _), settled = walk(
            careful, start, observed, limit, None if limit else quick
        )
        return steps._replace(last_cov=gram(last)), used, admitted, settled

    found = run_kernel(kernel, system, observed, rounding, rtol, cpu_chunk=_CPU_CHUNK)
    # Fused with the dropping of their lane axis, later changes could not be made in place.
    return jax.tree.map(lax.optimization_barrier, found)


class _Second(NamedTuple):
    """The values of the second filter. Only derivatives read the `steps` of its three ways."""

    steps: Steps
    gain: Array
    slack: Array
    log_volumes: Array
    settled: Array


def _second_filter(systems: System, feedback: Array, implied: Array, limit: int | None) -> _Second:
    def kernel(*args: Any) -> _Second:
        systems, *series = broadcast_lanes(jax.tree.map(in_lanes, args))

        def all_ways(factors: Array, now: list[Array]) -> Taken:
            gain, implied = now
            (found, _), factors, settled, easy = jax.vmap(
                lambda each, factor: step(*matrices_of(each, gain), factor, implied, None)
            )(systems, factors)
            volumes = jax.vmap(lambda whitener: log_spread(whitener[None]))(found.whitener[1:])
            kept = corrected(gain, found.gain[0]), diagonal(found.output_cov[0]), volumes
            return Taken((found, *kept), factors, settled.all(0), easy)

        (steps, gain, slack, volumes), last, settled = walk(all_ways, systems.start, series, limit)
        steps = jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), steps)
        steps = steps._replace(last_cov=jax.vmap(gram)(last))
        return _Second(steps, gain, slack, volumes.sum(0), settled)

    return run_kernel(kernel, systems, feedback, implied, cpu_chunk=_CPU_CHUNK)


def _error_systems(model: Parameters, transition: Array, errors: Errors) -> System:
    """The three ways to run the second filter, still without the first one's gains."""
    p, n = model.C.shape
    level = or_one(errors.outputs)
    # The errors of the outputs come first, and then those of the next state.
    sources = jnp.roll(jnp.eye(len(transition), n + p, dtype=level.dtype), p, axis=1)
    direct = pad_to(sources[:, :p], *sources.shape)
    # A state of lagged outputs stores them as they were read, errors included.
    stored = sources + pad_to(model.memory, *sources.shape)
    stored *= jnp.concatenate([level, errors.states])[None]
    return System(
        transition=jnp.stack([transition, transition, jnp.zeros_like(transition)]),
        noise=jnp.stack([stored, direct, direct]),
        start=jnp.zeros_like(transition, shape=(3, n, n)),
        level=jnp.ones_like(level, shape=(3, p)).at[0].set(level),
    )
