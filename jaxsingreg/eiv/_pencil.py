"""The values of a total least squares problem, from the triangle of its data. In lanes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import indices, norm, or_one, pad_to, product, transpose
from .._core.factor import identity, loop, row_at, solve_upper, triangle
from .._core.rank import CUTOFF_IN_EPS
from ._data import Reduced
from ._jacobi import orthogonalise, rounding_of, sort_columns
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


def solve_pencil(data: Reduced, noise: Noise | None, cutoff: Array, responses: int) -> Pencil:
    """Solve for the last `responses` columns; `cutoff` is each column's relative rounding."""
    columns = data.factor.shape[1]
    a, floor = pad_to(data.factor, columns), cutoff * data.scale
    if noise is None:
        a, basis = orthogonalise(a, identity(a, columns), floor / CUTOFF_IN_EPS)
        sizes, exact = norm(a), jnp.zeros_like(floor, bool)
        collinear = False
    else:
        a, basis = _remove_exact(product(a, noise.basis), noise, floor)
        exact_sizes = norm(a)
        a, basis = orthogonalise(jnp.where(noise.exact[None], 0, a), basis, floor / CUTOFF_IN_EPS)
        # An exact combination that vanishes in the data is a relation at no cost.
        exact = noise.exact & (exact_sizes > rounding_of(basis, floor))
        sizes, collinear = jnp.where(exact, exact_sizes, norm(a)), (noise.exact & ~exact).any(0)

    key = jnp.where(exact, jnp.inf, sizes)
    basis, (sizes, key) = sort_columns(key, basis, jnp.stack([sizes, key]))
    exact = key == jnp.inf
    inverse = _invert(basis[-responses:, :responses], or_one(data.scale[-responses:]))

    # How far rounding in the data can turn each relation towards each other column.
    error = rounding_of(basis, floor)
    own, other = sizes[None, :responses], or_one(sizes[responses:, None])
    ratio = jnp.where(exact[responses:, None], 0, own / other)
    gap = jnp.where(sizes[responses:, None] > 0, other * (1 - ratio * ratio), 0)
    turn = (error[None, :responses] + own / other * error[responses:, None]) / gap
    tied = ~(turn < 1).all(0).all(0)
    # There is no solution if such a turn could make the block for y singular.
    moved = product(jnp.abs(basis[-responses:, responses:]), turn)
    solvable = (jnp.abs(transpose(inverse)) * moved).sum(0).sum(0) < 1
    status = first_flag(
        (data.failed, Status.INVALID),
        (exact[responses - 1], Status.NO_SOLUTION),
        (tied | (collinear & ~solvable), Status.NOT_UNIQUE),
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

    return loop(a.shape[1], step, (a, noise.basis))


def _invert(block: Array, scale: Array) -> Array:
    """The inverse of a square block, whose rows are comparable once multiplied by `scale`."""
    size = len(block)
    if size == 1:
        return 1 / block
    block = block * scale[:, None]
    lengths = or_one(norm(block))
    upper = triangle(jnp.concatenate([block / lengths[None], identity(block, size)], axis=1))
    return solve_upper(upper[:, :size], upper[:, size:]) / lengths[:, None] * scale[None]
