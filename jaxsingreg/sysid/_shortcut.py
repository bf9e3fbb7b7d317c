"""A step of the covariance recursion by a Cholesky factor of the Gram matrix. In lanes.

It costs a fraction of a QR, and serves while no pivot is small. It calls no library, so
that XLA can compile a whole loop of small steps into one kernel.
"""

import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import indices, product, symmetric, transpose
from .._core.factor import identity, loop, row_at
from ._riccati import LEAST_SHARE, Steps
from ._walk import Step, Taken

# Beyond this many terms a library's product repays its call.
_MOST_FUSED = 16
# How far above the cutoff a pivot must be for `step` to have kept it too.
_CLEARLY_ABOVE = 100


def shortcut(transition: Array, noise: Array, rtol: Array) -> Step:
    """`step` as a function of the factor and the outputs observed, exact where it is `easy`."""
    info = jnp.finfo(transition.dtype)
    n = transition.shape[1]
    p = len(transition) - 2 * n
    # The outputs come first, and then the next state.
    moves, pushes = (transpose(jnp.roll(a[: n + p], p, 0)) for a in (transition, noise))
    noise_cov = product(transpose(pushes), pushes)
    noise_terms = _diagonal(noise_cov) + info.tiny / info.eps
    least = jnp.square(jnp.maximum(LEAST_SHARE, _CLEARLY_ABOVE * rtol))[None]

    def step(factor: Array, used: Array) -> Taken:
        rows, prior = _times(factor, moves), _times(transpose(factor), factor)
        joint = _times(transpose(rows), rows) + noise_cov
        counted = jnp.pad(used, ((0, n), (0, 0)), constant_values=True)
        eye = identity(joint, n + p)
        masked = jnp.where(counted[:, None] & counted[None], joint, eye)
        # The same row operations turn the identity into the whitener.
        reduced = _eliminate(jnp.concatenate([masked, eye[:, :p]], axis=1))
        pivots = _diagonal(reduced)
        terms = (jnp.square(moves) * _diagonal(prior)[:, None]).sum(0) + noise_terms
        easy = ((pivots > least * terms) | ~counted).all(0)
        reduced *= (1 / jnp.sqrt(pivots))[:, None]
        upper = jnp.where(indices(n, 3) <= indices(n, 3, 1), reduced[p:, p : p + n], 0)
        whitener = transpose(jnp.where(used[:, None], reduced[:p, p + n :], 0))

        sensed = rows[:, :p]
        cross = jnp.concatenate([joint[p:, :p], joint[:p, :p], _times(transpose(factor), sensed)])
        gain = _times(_times(cross, whitener), transpose(whitener))
        # Joseph's form, in which precise sensors cancel no digits.
        back = transpose(gain[n + p :])
        left = factor - _times(sensed, back)
        after = _times(transpose(left), left)
        after += _times(transpose(back), _times(noise_cov[:p, :p], back))
        found = Steps(gain, whitener, *map(symmetric, (joint[:p, :p], prior, after)))
        return Taken((found, used), upper, jnp.zeros_like(easy), easy)

    return step


def _times(a: Array, b: Array) -> Array:
    return product(a, b) if len(b) > _MOST_FUSED else (a[:, :, None] * b[None]).sum(1)


def _diagonal(a: Array) -> Array:
    return jnp.where(indices(len(a), 3) == indices(a.shape[1], 3, 1), a, 0).sum(1)


def _eliminate(a: Array) -> Array:
    """Gaussian elimination of a matrix that starts with a symmetric block."""

    def step(index: Array, a: Array) -> Array:
        row = row_at(a, index)
        ratio = row[: len(a)] * (1 / row_at(row, index))[None]
        return jnp.where(indices(len(a), 3) > index, a - ratio[:, None] * row[None], a)

    return loop(len(a) - 1, step, a)
