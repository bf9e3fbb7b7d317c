"""Minimum-trace factor analysis by a primal-dual interior-point method, in lanes.

The primal maximises `w'd` over `d ≥ 0` with `S = Σ - diag(d) ≽ 0`. The dual minimises
`trace(ΣY)` over `Y ≽ 0` with `z = diag(Y) - w ≥ 0`. Both stay strictly feasible, so a
solve that rounding stops early still yields valid bounds.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import diagonal, indices, or_one, product, symmetric, transpose
from .._core.batching import choose
from .._core.factor import identity, loop, row_at

T = TypeVar("T")

_MAX_STEPS = 60
# A step goes this share of a length that is known to stay inside the cones.
_SHARE = 0.95
_SHRINK = 0.8
_SHORTEST = 0.02


class _Iterate(NamedTuple):
    d: Array
    y: Array
    z: Array
    centring: Array
    active: Array


def embed(vector: Array) -> Array:
    """`diag(vector)`."""
    return identity(vector, len(vector)) * vector[None]


def inverse_factor(a: Array) -> Array:
    """`L⁻¹` for `a = L L'`."""
    rows, columns = indices(len(a), 3), indices(len(a), 3, 1)

    def step(index: Array, a: Array) -> Array:
        # The inverse grows in the columns that elimination has emptied.
        row = row_at(a, index)
        ratio = (row / or_one(row_at(row, index))[None])[:, None]
        return jnp.where(
            rows > index, jnp.where(columns == index, -ratio, a - ratio * row[None]), a
        )

    a = loop(len(a) - 1, step, a)
    unit = jnp.where(rows > columns, a, identity(a, len(a)))
    return unit * (1 / jnp.sqrt(diagonal(a)))[:, None]


def _is_definite(a: Array) -> Array:
    rows = indices(len(a), 3)

    def step(index: Array, a: Array) -> Array:
        row = row_at(a, index)
        ratio = row / or_one(row_at(row, index))[None]
        return jnp.where(rows > index, a - ratio[:, None] * row[None], a)

    return (diagonal(loop(len(a) - 1, step, a)) > 0).all(0)


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[None]).sum(1)


def _step_length(
    matrix: Array, d_matrix: Array, vector: Array, d_vector: Array, active: Array
) -> Array:
    """A step of at most 1 that keeps a matrix definite and a vector positive, or zero."""
    # The diagonal gives a limit for free, and trial factorisations do the rest.
    rates = jnp.maximum(-d_vector / vector, -diagonal(d_matrix) / diagonal(matrix))
    longest = 1 / jnp.maximum(rates.max(0), _SHARE)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length, searching = state
        searching &= ~_is_definite(matrix + length[None, None] * d_matrix)
        length = jnp.where(searching, length * _SHRINK, length)
        usable = length > _SHORTEST * longest
        return jnp.where(usable, length, 0), searching & usable

    length, _ = lax.while_loop(lambda state: state[1].any(), attempt, (longest, active))
    return _SHARE * length


def maximise(
    cov: Array, weights: Array, start: Array, gap: Array, active: Array
) -> tuple[Array, Array]:
    """`d` and `Y`, to a mean complementarity of `gap`, from a strictly feasible `d`.

    Lanes that are not `active` keep their starting point.
    """
    pairs = 2 * len(cov)

    def inverse_slack(d: Array) -> Array:
        factor = inverse_factor(cov - embed(d))
        return product(transpose(factor), factor)

    def step(state: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, (d, y, z, centring, active) = state
        slack, inverse = cov - embed(d), inverse_slack(d)
        mean = ((slack * y).sum(0).sum(0) + (d * z).sum(0)) / pairs
        factor = inverse_factor(y * inverse + embed(z / d))

        def solve(right: Array) -> Array:
            return (factor * _times(factor, right)[:, None]).sum(0)

        # Newton's method on YS = μI and zd = μ: first for μ = 0, then with Mehrotra's
        # second-order term from that prediction.
        d_d = solve(weights)
        d_y = symmetric(product(y * d_d[None], inverse)) - y
        bend_y, bend_z = d_y * d_d[None], (z + z * d_d / d) * d_d / d
        target = (centring * mean)[None]
        barrier = diagonal(inverse) - 1 / d
        d_d = solve(weights - target * barrier - (bend_y * inverse).sum(1) + bend_z)
        d_y = target[None] * inverse - y + symmetric(product(y * d_d[None] + bend_y, inverse))
        d_z = (target - z * d_d) / d - z + bend_z

        active &= (mean > gap) & jnp.isfinite(d_y.sum(0) + d_z).all(0)
        primal = _step_length(slack, -embed(d_d), d, d_d, active)
        dual = _step_length(y, d_y, z, d_z, active)
        moved = (d + primal[None] * d_d, y + dual[None, None] * d_y, z + dual[None] * d_z)
        d, y, z = choose(active, moved, (d, y, z))
        # After a short step, aim nearer the central path.
        centring = 0.05 + 0.8 * jnp.square(1 - jnp.minimum(primal, dual))
        return count + 1, _Iterate(d, y, z, centring, active & (primal + dual > 0))

    inverse = inverse_slack(start)
    y = inverse * 2 * (weights / diagonal(inverse)).max(0)[None, None]
    first = _Iterate(start, y, diagonal(y) - weights, jnp.full_like(y[0, 0], 0.2), active)
    _, last = lax.while_loop(
        lambda state: (state[0] < _MAX_STEPS) & state[1].active.any(), step, (jnp.int32(0), first)
    )
    return last.d, last.y
