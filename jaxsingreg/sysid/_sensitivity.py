"""The derivatives of the covariance recursion, from the values that it stored."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import product, symmetric
from .._core.tangents import with_rule
from ._riccati import Steps, System, corrected, matrices_of, output_rows

_DOUBLINGS = 24


def differentiable(steps: Steps, system: System, correction: Array | None, steady: bool) -> Steps:
    """`steps` as a function of `system`, with the choice of outputs held fixed.

    `correction` is a gain on the outputs' exact relations. It changes no derivative,
    but keeps rounding in them from growing.
    """

    def tangent(steps: Steps, d_system: System, system: System, correction: Array | None) -> Steps:
        def advance(d_cov: Array, now: tuple) -> tuple[Array, Steps]:
            step, extra, gain, d_gain = now
            matrices, d_matrices = jax.jvp(matrices_of, (system, gain), (d_system, d_gain))
            return _step_tangent(step, extra, matrices, d_matrices, d_cov)

        series = (steps._replace(last_cov=None), correction, system.feedback, d_system.feedback)
        if steady:
            now = jax.tree.map(lambda a: a[0], series)
            forcing, _ = advance(jnp.zeros_like(system.start), now)
            stable, transition = corrected(now[0].gain, now[1]), matrices_of(system, now[2])[0]
            d_start = _lyapunov(_left_by(stable, slice(len(forcing)), transition), forcing)
        else:
            d_start = 2 * symmetric(product(system.start.T, d_system.start))
        d_last, d_steps = lax.scan(advance, d_start, series)
        return d_steps._replace(last_cov=d_last)

    return with_rule(tangent, steps, system, system, correction)


def _left_by(gain: Array, rows: slice, tree: Any) -> Any:
    """These rows of each matrix of `z`, less what the gain makes of the outputs' rows."""
    return jax.tree.map(
        lambda a: a[rows] - product(gain[rows], output_rows(a, gain.shape[1])), tree
    )


def _step_tangent(
    step: Steps,
    correction: Array | None,
    matrices: tuple[Array, Array],
    d_matrices: tuple[Array, Array],
    d_cov: Array,
) -> tuple[Array, Steps]:
    # The covariance of what the gain leaves of z is stationary in the gain. For J = cov z,
    # the gain moves by (dJ[:, outputs] - gain dJ[outputs, outputs]) W W'.
    n, p, whitener, cov = len(d_cov), len(step.whitener), step.whitener, step.prior_cov
    both, stable = (*matrices, *d_matrices), corrected(step.gain, correction)

    def d_left(rows: slice) -> Array:
        closed, noise, d_closed, d_noise = _left_by(stable, rows, both)
        moved = 2 * product(d_closed, cov) + product(closed, d_cov)
        return symmetric(product(moved, closed.T) + 2 * product(d_noise, noise.T))

    transition, noise, d_transition, d_noise = both
    seen, heard, d_seen, d_heard = (output_rows(a, p).T for a in both)
    d_cross = product(transition, product(cov, d_seen) + product(d_cov, seen))
    d_cross += product(d_transition, product(cov, seen))
    d_cross += product(d_noise, heard) + product(noise, d_heard)
    d_outputs = symmetric(output_rows(d_cross, p))
    stretch = product(product(whitener.T, d_outputs), whitener)
    return d_left(slice(n)), Steps(
        gain=product(product(d_cross - product(step.gain, d_outputs), whitener), whitener.T),
        whitener=-product(whitener, jnp.triu(stretch, 1) + jnp.tril(jnp.triu(stretch)) / 2),
        output_cov=d_outputs,
        prior_cov=d_cov,
        state_cov=d_left(slice(n + p, None)),
    )


def _lyapunov(closed: Array, forcing: Array) -> Array:
    """`X = closed X closed' + forcing`, by doubling the number of terms summed."""

    def double(total: Array, power: Array) -> tuple[Array, None]:
        return total + product(product(power, total), power.T), None

    _, powers = lax.scan(lambda a, _: (product(a, a), a), closed, length=_DOUBLINGS)
    return lax.scan(double, forcing, powers)[0]
