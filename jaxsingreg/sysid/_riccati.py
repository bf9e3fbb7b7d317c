"""The covariance recursion of the Kalman filter, in square-root form.

With `x` the error of the predicted state and `e` standard normal, a step regresses
`z = (next state, outputs, state) = transition @ x + noise @ e` on the outputs. An output
that the others explain exactly is left out like a missing one, so nothing singular is
ever inverted. No data enter, only the pattern of missing outputs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import (
    apply,
    diagonal,
    gram,
    indices,
    norm,
    or_one,
    pad_to,
    product,
    symmetric,
    transpose,
)
from .._core.batching import broadcast_lanes, run_kernel, where_needed
from .._core.factor import identity, in_lanes, row_at, set_row, solve_upper, triangle
from .._core.rank import prefer_earlier, reveal
from .._core.tangents import with_rule

_CPU_CHUNK = 64
# Without pivoting, a diagonal entry can overstate its direction by about this much.
_CLEARLY_ABOVE = 1000
_SETTLED_IN_EPS = 4
_DOUBLINGS = 24


class System(NamedTuple):
    """The matrices of `z`, and `start`, where `start'start` is the first covariance.

    Attributes
    ----------
    feedback, level
        If given, the system is that of the errors of another filter, whose gains at
        each step are `feedback` and whose outputs carry white errors of size `level`.
    """

    transition: Array
    noise: Array
    start: Array
    feedback: Array | None = None
    level: Array | None = None


def _matrices(system: System, gain: Array | None) -> tuple[Array, Array]:
    """The transition and the noise of the step whose feedback is `gain`."""
    if gain is None or system.level is None:
        return system.transition, system.noise
    seen = output_rows(system.transition, gain.shape[1])
    return system.transition - product(gain, seen), system.noise - gain * system.level[None]


class Steps(NamedTuple):
    """What each step finds, time first.

    Attributes
    ----------
    gain
        The regression of `z` on the outputs used. Other columns are zero.
    whitener
        Triangular `W`, where `W W'` inverts the covariance of the outputs used.
    output_cov
        The covariance of all the innovations.
    prior_cov, state_cov
        The covariance of the state's error before and after the step's outputs.
    last_cov
        That of the state after the last step. It has no time axis.
    """

    gain: Array
    whitener: Array
    output_cov: Array
    prior_cov: Array
    state_cov: Array
    last_cov: Any = None


class Recursion(NamedTuple):
    """The steps, the `(T, p)` outputs that they used, and whether the last changed nothing."""

    steps: Steps
    used: Array
    settled: Array


def recurse(system: System, observed: Array, rtol: Array | None, limit: int | None) -> Recursion:
    """The values of the recursion, as constants of differentiation.

    Without `rtol` the observed outputs are known to have full rank. With a `limit`, one
    step is repeated at most that often, and the result is its fixed point.
    """

    def kernel(*args: Any) -> Recursion:
        system, observed, rtol = broadcast_lanes(jax.tree.map(in_lanes, args))
        return _in_lanes(system, observed, rtol, limit)

    return run_kernel(kernel, system, observed, rtol, cpu_chunk=_CPU_CHUNK)


def _in_lanes(system: System, observed: Array, rtol: Array | None, limit: int | None) -> Recursion:
    length = len(observed)
    stop = length if limit is None else limit
    time = indices(length, 1)
    changes = jnp.zeros_like(time[1:], bool)
    for a in (system.feedback, observed):
        if a is not None:
            changes |= (a[1:] != a[:-1]).any(range(1, a.ndim))
    next_change = jnp.append(jnp.where(changes, time[1:], stop), jnp.int32(stop))
    next_change = lax.cummin(next_change, reverse=True)

    @jax.jit
    def step_at(index: Array, factor: Array) -> tuple[tuple[Steps, Array], Array, Array]:
        gain = None if system.feedback is None else row_at(system.feedback, index)
        return _step(*_matrices(system, gain), row_at(observed, index), factor, rtol)

    def advance(state: tuple) -> tuple:
        t, factor, _, stored = state
        index = jnp.minimum(t, length - 1)
        found, factor, settled = step_at(index, factor)

        def store(row: Array, stored: tuple) -> tuple:
            return jax.tree.map(lambda rows, new: set_row(rows, row, new), stored, found)

        # Once settled, every step is the same until the pattern of outputs changes.
        t = jnp.where(settled.all(), row_at(next_change, index), t + 1)
        return t, factor, settled, lax.fori_loop(index, jnp.minimum(t, length), store, stored)

    # This call is never run: it gives the shapes.
    found, _, settled = step_at(jnp.int32(0), system.start)
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(length, *a.shape)), found)
    start = (jnp.int32(0), system.start, jnp.zeros_like(settled), empty)
    _, factor, settled, (steps, used) = lax.while_loop(lambda s: s[0] < stop, advance, start)
    return Recursion(steps._replace(last_cov=gram(factor)), used, settled)


def _step(
    transition: Array, noise: Array, observed: Array, factor: Array, rtol: Array | None
) -> tuple[tuple[Steps, Array], Array, Array]:
    n, p = len(factor), len(observed)
    # Each column is measured against the terms that make it up, whatever its units.
    spread = norm(factor)
    unit = or_one(apply(jnp.abs(transition), spread) + norm(transpose(noise)))
    rows = jnp.concatenate([product(factor, transpose(transition)), transpose(noise)]) / unit[None]
    outputs = rows[:, n : n + p]

    def eliminate(used: Array) -> tuple[Array, Array]:
        # An unused output is replaced by noise of its own, which explains nothing.
        given = jnp.concatenate([jnp.where(used[None], outputs, 0), rows], axis=1)
        spare = pad_to(jnp.where(used[None], 0, identity(rows, p)), p, given.shape[1])
        return triangle(jnp.concatenate([given, spare])), used

    upper, used = eliminate(observed)
    if rtol is not None:

        def independent() -> tuple[Array, Array]:
            scaled = outputs * (prefer_earlier(p, rows.dtype) / rtol[None])[None]
            pivoted, _ = reveal(jnp.where(observed[None], scaled, 0), p)
            return eliminate(pivoted.position < pivoted.rank[None])

        upper, used = where_needed(_doubtful(upper[:p], rtol[None]), independent, (upper, used))

    right = jnp.concatenate([upper[:p, p:], identity(rows, p)], axis=1)
    solved = jnp.where(used[:, None], solve_upper(upper[:p, :p], right), 0)
    coef, whitener = jnp.split(solved, [len(unit)], axis=1)
    remainder = upper[p : p + n, p : p + n]
    if rtol is not None and n:
        # Rounding left in a state that is now known would later pass for noise.
        floor = rtol[None] * (1 + jnp.abs(coef[:, :n]).sum(0))
        rough = remainder
        remainder = where_needed(
            _doubtful(rough, floor),
            lambda: reveal(rough / floor[None], n)[0].rows * floor[None],
            rough,
        )

    relative = spread / unit[:n]
    change = jnp.abs(gram(remainder) - gram(factor / unit[None, :n]))
    rounding = _SETTLED_IN_EPS * jnp.finfo(rows.dtype).eps / 2
    settled = (change <= rounding * (relative[:, None] + relative[None])).all((0, 1))
    output_unit = unit[n : n + p]
    found = Steps(
        gain=transpose(coef / output_unit[:, None] * unit[None]),
        whitener=jnp.where(used[None], whitener / output_unit[:, None], 0),
        output_cov=gram(outputs * output_unit[None]),
        prior_cov=gram(factor),
        state_cov=gram(upper[p:, 2 * p + n :] * unit[None, n + p :]),
    )
    return (
        (found, used),
        jnp.where(settled[None, None], factor, remainder * unit[None, :n]),
        settled,
    )


def _doubtful(upper: Array, floor: Array) -> Array:
    return (jnp.abs(diagonal(upper)) < _CLEARLY_ABOVE * floor).any(0)


def differentiable(steps: Steps, system: System, correction: Array | None, steady: bool) -> Steps:
    """`steps` as a function of `system`, with the choice of outputs held fixed.

    `correction` is a gain on the outputs' exact relations. It changes no derivative,
    but keeps rounding in them from growing.
    """

    def tangent(steps: Steps, d_system: System, system: System, correction: Array | None) -> Steps:
        def advance(d_cov: Array, now: tuple) -> tuple[Array, Steps]:
            step, extra, gain, d_gain = now
            matrices, d_matrices = jax.jvp(_matrices, (system, gain), (d_system, d_gain))
            return _step_tangent(step, extra, matrices, d_matrices, d_cov)

        series = (steps._replace(last_cov=None), correction, system.feedback, d_system.feedback)
        if steady:
            now = jax.tree.map(lambda a: a[0], series)
            forcing, _ = advance(jnp.zeros_like(system.start), now)
            closed = product(_residual_map(now[0].gain, now[1]), _matrices(system, now[2])[0])
            d_start = _lyapunov(closed[: len(forcing)], forcing)
        else:
            d_start = 2 * symmetric(product(system.start.T, d_system.start))
        d_last, d_steps = lax.scan(advance, d_start, series)
        return d_steps._replace(last_cov=d_last)

    return with_rule(tangent, steps, system, system, correction)


def output_rows(a: Array, outputs: int) -> Array:
    """The rows of the outputs, among those of `z`."""
    states = (len(a) - outputs) // 2
    return a[states : states + outputs]


def corrected(gain: Array, correction: Array | None) -> Array:
    """`gain`, plus `correction` applied to what it leaves of the outputs."""
    if correction is None:
        return gain
    return gain + correction - product(correction, output_rows(gain, gain.shape[1]))


def _residual_map(gain: Array, correction: Array | None) -> Array:
    eye = jnp.eye(len(gain), dtype=gain.dtype)
    return eye - product(corrected(gain, correction), output_rows(eye, gain.shape[1]))


def _step_tangent(
    step: Steps,
    correction: Array | None,
    matrices: tuple[Array, Array],
    d_matrices: tuple[Array, Array],
    d_cov: Array,
) -> tuple[Array, Steps]:
    # For J = cov z, the residual E z has the covariance E J E', which is stationary in the
    # gain, and the gain moves by E dJ[:, outputs] W W'.
    (transition, noise), (d_transition, d_noise) = matrices, d_matrices
    n, p, whitener = len(d_cov), len(step.whitener), step.whitener
    moved = 2 * product(d_transition, step.prior_cov) + product(transition, d_cov)
    d_joint = symmetric(product(moved, transition.T) + 2 * product(d_noise, noise.T))
    d_cross = output_rows(d_joint, p).T
    d_outputs = output_rows(d_cross, p)
    residual = _residual_map(step.gain, correction)
    d_left = symmetric(product(product(residual, d_joint), residual.T))
    stretch = product(product(whitener.T, d_outputs), whitener)
    return d_left[:n, :n], Steps(
        gain=product(product(d_cross - product(step.gain, d_outputs), whitener), whitener.T),
        whitener=-product(whitener, jnp.triu(stretch, 1) + jnp.tril(jnp.triu(stretch)) / 2),
        output_cov=d_outputs,
        prior_cov=d_cov,
        state_cov=d_left[n + p :, n + p :],
    )


def _lyapunov(closed: Array, forcing: Array) -> Array:
    """`X = closed X closed' + forcing`, by doubling the number of terms summed."""

    def double(total: Array, power: Array) -> tuple[Array, None]:
        return total + product(product(power, total), power.T), None

    _, powers = lax.scan(lambda a, _: (product(a, a), a), closed, length=_DOUBLINGS)
    return lax.scan(double, forcing, powers)[0]
