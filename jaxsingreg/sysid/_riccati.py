"""The covariance recursion of the Kalman filter, in square-root form.

With `x` the error of the predicted state and `e` standard normal, a step regresses
`z = (next state, outputs, state) = transition @ x + noise @ e` on the outputs. An output
that the others explain exactly is left out like a missing one, so nothing singular is
ever inverted. No data enter, only the pattern of missing outputs.
"""

from typing import NamedTuple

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
    """`(T, 2n + p, ·)` matrices, or `(1, 2n + p, ·)` if constant, and `cov x[0] = start'start`."""

    transition: Array
    noise: Array
    start: Array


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
    next_cov, state_cov
        What is left of the covariance of the next state, and of the present one.
    """

    gain: Array
    whitener: Array
    output_cov: Array
    next_cov: Array
    state_cov: Array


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

    def kernel(*args: object) -> Recursion:
        return _in_lanes(*broadcast_lanes(jax.tree.map(in_lanes, args)), limit)

    return run_kernel(kernel, system, observed, rtol, cpu_chunk=_CPU_CHUNK)


def _in_lanes(system: System, observed: Array, rtol: Array | None, limit: int | None) -> Recursion:
    length = len(observed)
    stop = length if limit is None else limit
    time = indices(length, 1)
    changes = jnp.zeros_like(time[1:], bool)
    for a in (system.transition, system.noise, observed):
        if len(a) > 1:
            changes |= (a[1:] != a[:-1]).any(range(1, a.ndim))
    next_change = jnp.append(jnp.where(changes, time[1:], stop), jnp.int32(stop))
    next_change = lax.cummin(next_change, reverse=True)

    @jax.jit
    def step_at(index: Array, factor: Array) -> tuple[tuple[Steps, Array], Array, Array]:
        now = (row_at(a, index) for a in (system.transition, system.noise, observed))
        return _step(*now, factor, rtol)

    def advance(state: tuple) -> tuple:
        t, factor, _, stored, visited = state
        index = jnp.minimum(t, length - 1)
        found, factor, settled = step_at(index, factor)
        stored = jax.tree.map(lambda rows, row: set_row(rows, index, row), stored, found)
        # Once settled, every step is the same until the pattern of outputs changes.
        t = jnp.where(settled.all(), row_at(next_change, index), t + 1)
        return t, factor, settled, stored, set_row(visited, index, index)

    # This call is never run: it gives the shapes.
    found, _, settled = step_at(jnp.int32(0), system.start)
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(length, *a.shape)), found)
    start = (jnp.int32(0), system.start, jnp.zeros_like(settled), empty, jnp.zeros_like(time))
    _, _, settled, stored, visited = lax.while_loop(lambda s: s[0] < stop, advance, start)
    source = lax.cummax(visited)
    steps, used = jax.tree.map(lambda a: a.at[source].get(mode="promise_in_bounds"), stored)
    return Recursion(steps, used, settled)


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
    factor = jnp.where(settled[None, None], factor, remainder * unit[None, :n])
    output_unit = unit[n : n + p]
    found = Steps(
        gain=transpose(coef / output_unit[:, None] * unit[None]),
        whitener=jnp.where(used[None], whitener / output_unit[:, None], 0),
        output_cov=gram(outputs * output_unit[None]),
        next_cov=gram(factor),
        state_cov=gram(upper[p:, 2 * p + n :] * unit[None, n + p :]),
    )
    return (found, used), factor, settled


def _doubtful(upper: Array, floor: Array) -> Array:
    return (jnp.abs(diagonal(upper)) < _CLEARLY_ABOVE * floor).any(0)


def differentiable(steps: Steps, system: System, correction: Array | None, steady: bool) -> Steps:
    """`steps` as a function of `system`, with the choice of outputs held fixed.

    `correction` is a gain on the outputs' exact relations. It changes no derivative,
    but keeps rounding in them from growing.
    """

    def tangent(steps: Steps, d_system: System, system: System, correction: Array | None) -> Steps:
        varying = len(system.transition) > 1
        matrices = (*system[:2], *d_system[:2])
        fixed = tuple(a[0] for a in matrices)

        def advance(covs: tuple[Array, Array], now: tuple) -> tuple[tuple[Array, Array], Steps]:
            step, extra, own = now
            d_step = _step_tangent(step, extra, *(own or fixed), *covs)
            return (step.next_cov, d_step.next_cov), d_step

        series = (steps, correction, matrices if varying else None)
        if not steady:
            d_start = 2 * symmetric(product(system.start.T, d_system.start))
            return lax.scan(advance, (gram(system.start), d_start), series)[1]

        now = jax.tree.map(lambda a: a[0], series)
        cov = steps.next_cov[0]
        forcing = advance((cov, jnp.zeros_like(cov)), now)[0][1]
        closed = product(_residual_map(now[0].gain, now[1]), fixed[0])[: len(cov)]
        d_step = advance((cov, _lyapunov(closed, forcing)), now)[1]
        return jax.tree.map(lambda a: a[None], d_step)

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
    transition: Array,
    noise: Array,
    d_transition: Array,
    d_noise: Array,
    cov: Array,
    d_cov: Array,
) -> Steps:
    # For J = cov z, the residual E z has the covariance E J E', which is stationary in the
    # gain, and the gain moves by E dJ[:, outputs] W W'.
    n, p, whitener = len(cov), len(step.whitener), step.whitener
    moved = 2 * product(d_transition, cov) + product(transition, d_cov)
    d_joint = symmetric(product(moved, transition.T) + 2 * product(d_noise, noise.T))
    d_cross = output_rows(d_joint, p).T
    d_outputs = output_rows(d_cross, p)
    residual = _residual_map(step.gain, correction)
    d_left = symmetric(product(product(residual, d_joint), residual.T))
    stretch = product(product(whitener.T, d_outputs), whitener)
    return Steps(
        gain=product(product(d_cross - product(step.gain, d_outputs), whitener), whitener.T),
        whitener=-product(whitener, jnp.triu(stretch, 1) + jnp.tril(jnp.triu(stretch)) / 2),
        output_cov=d_outputs,
        next_cov=d_left[:n, :n],
        state_cov=d_left[n + p :, n + p :],
    )


def _lyapunov(closed: Array, forcing: Array) -> Array:
    """`X = closed X closed' + forcing`, by doubling the number of terms summed."""

    def double(total: Array, power: Array) -> tuple[Array, None]:
        return total + product(product(power, total), power.T), None

    _, powers = lax.scan(lambda a, _: (product(a, a), a), closed, length=_DOUBLINGS)
    return lax.scan(double, forcing, powers)[0]
