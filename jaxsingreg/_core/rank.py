"""The rank decision. Every rank in the package is a count of `above_cutoff`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .arithmetic import indices, keep_leading, or_one, pad_to
from .factor import (
    identity,
    invert_order,
    pivoted_triangle,
    scatter_rows,
    solve_leading,
    take_columns,
)

# Householder QR of a few thousand rows errs by about 5 eps of a column's norm.
CUTOFF_IN_EPS = 16
# A direction between these multiples of the cutoff could be rounding or data.
DOUBTFUL = (0.5, 10.0)
_FEW = 16


@functools.cache
def default_cutoff(dtype: DTypeLike) -> float:
    return CUTOFF_IN_EPS * float(jnp.finfo(dtype).eps)


def as_floor(size: Array) -> Array:
    """A cutoff in a column's own units, kept large enough to divide by."""
    info = jnp.finfo(size.dtype)
    return jnp.maximum(size, info.tiny)


def above_cutoff(spectrum: Array, most: Array | int) -> Array:
    """How many directions count, given their sizes over the cutoff."""
    return jnp.minimum((spectrum > 1).sum(0, jnp.int32), most)


def near_cutoff(spectrum: Array, most: Array | int) -> Array:
    """Whether one of the first `most` directions is too close to call."""
    spectrum = keep_leading(spectrum, jnp.asarray(most))
    return ((spectrum > DOUBTFUL[0]) & (spectrum < DOUBTFUL[1])).any(0)


def direction_sizes(inverse: Array) -> Array:
    """The spectrum, from the inverse of a pivoted triangle in units of its floors.

    Column `i` of the inverse holds the combination of columns that leaves pivot `i`.
    Rounding adds up over that combination, so the pivot is measured against its length.
    """
    square = (inverse * inverse).sum(0)
    sizes = jnp.where(square > 0, 1 / jnp.sqrt(or_one(square)), 0)
    # No direction counts for more than one chosen before it.
    if len(sizes) > _FEW:
        return lax.cummin(sizes)
    axes = sizes.ndim + 1
    earlier = indices(len(sizes), axes) <= indices(len(sizes), axes, 1)
    return jnp.where(earlier, sizes[:, None], jnp.inf).min(0)


def prefer_earlier(columns: int, dtype: DTypeLike) -> Array:
    """Weights just above 1 that settle tied pivots, which rounding would otherwise."""
    return 1 + (columns - indices(columns, 2)).astype(dtype) / (128 * max(columns, 1))


class Pivoted(NamedTuple):
    """The kept rows of a pivoted triangle, each column in units of its floor."""

    rows: Array
    position: Array
    rank: Array

    def inverse(self) -> Array:
        """`W` with `rows @ W = I`, using the pivot columns alone."""
        return scatter_rows(_sorted_inverse(*self), self.position)


def _sorted_inverse(rows: Array, position: Array, rank: Array) -> Array:
    upper = take_columns(rows, invert_order(position)[: len(rows)])
    return solve_leading(upper, identity(rows, len(rows)), rank)


def decide(rows: Array, position: Array, most: Array | int) -> tuple[Pivoted, Array]:
    """The rank and spectrum of a pivoted triangle in units of its floors."""
    tiny = jnp.finfo(rows.dtype).eps
    measurable = (jnp.abs(rows).max(1) > tiny).sum(0, jnp.int32)
    spectrum = direction_sizes(_sorted_inverse(rows, position, measurable))
    rank = above_cutoff(spectrum, most)
    rows = keep_leading(rows, rank)
    return Pivoted(rows, position, rank), pad_to(spectrum, rows.shape[1])


def reveal(scaled: Array, most: Array | int) -> tuple[Pivoted, Array]:
    """The rank and spectrum of a matrix whose columns are in units of their floors."""
    square = (scaled * scaled).sum(0, keepdims=True)
    pivoted, spectrum = decide(*pivoted_triangle(scaled), most)
    # A column that is all rounding becomes exactly zero.
    return pivoted._replace(rows=jnp.where(square > 1, pivoted.rows, 0)), spectrum
