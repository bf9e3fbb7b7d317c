"""The derivatives of the covariance recursion, from the values that it stored."""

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
            closed = product(_residual_map(now[0].gain, now[1]), matrices_of(system, now[2])[0])
            d_start = _lyapunov(closed[: len(forcing)], forcing)
        else:
            d_start = 2 * symmetric(product(system.start.T, d_system.start))
        d_last, d_steps = lax.scan(advance, d_start, series)
        return d_steps._replace(last_cov=d_last)

    return with_rule(tangent, steps, system, system, correction)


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
