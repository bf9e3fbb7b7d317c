"""The values of a total least squares problem, from the triangle of its data. In lanes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import indices, norm, or_one, pad_to, product, transpose
from .._core.factor import identity, loop, row_at, solve_upper, triangle
from .._core.rank import CUTOFF_IN_EPS
from .._core.reduce import Centred
from ._jacobi import rounding_of, singular_pairs, sort_columns
from ._status import Status, first_flag


class Noise(NamedTuple):
    """Combinations of the variables, as columns: each has unit noise, or is `exact`.

    Their noises are uncorrelated.
    """

    basis: Array
    exact: Array


class Pencil(NamedTuple):
    """Combinations of the variables that are uncorrelated in both the data and the noise.

    Attributes
    ----------
    basis
        The combinations as columns, smallest first: the leading `p` are the relations.
    sizes
        Their root mean squares in the data.
    exact
        Whether one has no noise, and so cannot become a relation. The others have unit noise.
    inverse
        The inverse of the relations' block for `y`.
    """

    basis: Array
    sizes: Array
    exact: Array
    inverse: Array
    status: Array


def solve_pencil(data: Centred, noise: Noise | None, cutoff: Array, responses: int) -> Pencil:
    """Solve for the last `responses` columns; `cutoff` is each column's relative rounding."""
    columns = data.factor.shape[1]
    a, floor = pad_to(data.factor, columns), cutoff * data.scale
    if noise is None:
        sizes, basis = singular_pairs(a, None, floor / CUTOFF_IN_EPS)
        key = sizes
    else:
        a, basis = _remove_exact(product(a, noise.basis), noise, floor)
        exact_sizes = norm(a)
        a = jnp.where(noise.exact[None], 0, a)
        sizes, basis = singular_pairs(a, basis, floor / CUTOFF_IN_EPS)
        # An exact combination comes last, or first if it vanishes: a relation at no cost.
        vanishes = exact_sizes <= rounding_of(basis, floor)
        key = jnp.where(noise.exact, jnp.where(vanishes, -jnp.inf, jnp.inf), sizes)
        sizes = jnp.where(key == jnp.inf, exact_sizes, sizes)

    basis, (sizes, key) = sort_columns(key, basis, jnp.stack([sizes, key]))
    exact, free = key == jnp.inf, key == -jnp.inf
    inverse = _invert(basis[-responses:, :responses], or_one(data.scale[-responses:]))

    error = rounding_of(basis, floor)
    highest = jnp.where(free, 0, sizes + error)[:responses].max(0)
    tied = jnp.where(exact, jnp.inf, sizes - error)[responses:].min(0) <= highest
    # How far rounding in the data can turn each relation towards each other column.
    other = or_one(sizes[responses:, None])
    ratio = sizes[None, :responses] / other
    gap = other * jnp.where(exact[responses:, None], 1, 1 - ratio * ratio)
    turn = (error[None, :responses] + ratio * error[responses:, None]) / gap
    # There is no solution if such a turn could make the block for y singular.
    moved = product(jnp.abs(basis[-responses:, responses:]), turn)
    solvable = (jnp.abs(transpose(inverse)) * moved).sum(0).sum(0) < 1
    status = first_flag(
        (data.failed, Status.INVALID),
        (exact[responses - 1], Status.NO_SOLUTION),
        (tied | (free[0] & ~solvable), Status.NOT_UNIQUE),
        (~solvable, Status.NO_SOLUTION),
    )
    return Pencil(basis, sizes, exact, inverse, status)


def _remove_exact(a: Array, noise: Noise, floor: Array) -> tuple[Array, Array]:
    """Regress every column on the exact ones, by Gram-Schmidt, and do the same to the basis."""
    place = indices(a.shape[1], 2)

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        column, combination = (row_at(part, index, axis=1)[:, None] for part in state)
        size = norm(column)
        usable = row_at(noise.exact, index)[None] & (size > rounding_of(combination, floor))
        inverse = jnp.where(usable, 1 / or_one(size), 0)
        column, combination = column * inverse[None], combination * inverse[None]
        later = ~noise.exact | (place > index)
        share = jnp.where(later, (column * state[0]).sum(0), 0)[None]
        return state[0] - column * share, state[1] - combination * share

    steps = jnp.where(noise.exact, place + 1, 0).max()
    return loop(steps, step, (a, noise.basis))


def _invert(block: Array, scale: Array) -> Array:
    """The inverse of a square block, whose rows are comparable once multiplied by `scale`."""
    size = len(block)
    if size == 1:
        return 1 / block
    block = block * scale[:, None]
    lengths = or_one(norm(block))
    upper = triangle(jnp.concatenate([block / lengths[None], identity(block, size)], axis=1))
    return solve_upper(upper[:, :size], upper[:, size:]) / lengths[:, None] * scale[None]
