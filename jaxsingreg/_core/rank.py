"""The rank decision. Every rank in the package is a count of `above_cutoff`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .arithmetic import indices, keep_leading, pad_to
from .factor import (
    identity,
    invert_order,
    pivoted_triangle,
    scatter_rows,
    solve_leading,
    take_columns,
)

# Householder QR of a few thousand rows errs by up to about 5 eps of a column's norm.
CUTOFF_IN_EPS = 16
# A direction between these multiples of the cutoff could be rounding or data.
DOUBTFUL = (0.5, 10.0)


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


def largest_first(pivots: Array, length: int) -> Array:
    """Pivots as a spectrum; rounding may have left tied ones slightly out of order."""
    pivots = jnp.abs(pivots)
    if len(pivots) > 16:
        return pad_to(lax.cummin(pivots), length)
    earlier = indices(len(pivots), 3) <= indices(len(pivots), 3, 1)
    return pad_to(jnp.where(earlier, pivots[:, None], jnp.inf).min(0, initial=jnp.inf), length)


def prefer_earlier(columns: int, dtype: DTypeLike) -> Array:
    """Weights just above 1 that settle tied pivots, which rounding would otherwise."""
    return 1 + (columns - indices(columns, 2)).astype(dtype) / (128 * max(columns, 1))


class Pivoted(NamedTuple):
    """The kept rows of a pivoted triangle, each column in units of its floor."""

    rows: Array
    position: Array
    rank: Array

    def sorted_rows(self) -> Array:
        return take_columns(self.rows, invert_order(self.position))

    def inverse(self) -> Array:
        """`W` with `rows @ W = I`, using the pivot columns alone."""
        eye = identity(self.rows, len(self.rows))
        inverse = solve_leading(self.sorted_rows(), eye, self.rank)
        return scatter_rows(inverse, self.position)


def reveal(scaled: Array, most: Array | int) -> tuple[Pivoted, Array]:
    """The rank and spectrum of a matrix whose columns are in units of their floors."""
    # A column that is all rounding becomes exactly zero.
    scaled = jnp.where((scaled * scaled).sum(0, keepdims=True) > 0.25, scaled, 0)
    rows, position = pivoted_triangle(scaled)
    on_diagonal = indices(len(rows), 3) == position[None]
    pivots = jnp.where(on_diagonal, rows, 0).sum(1)
    spectrum = largest_first(pivots, scaled.shape[1])
    rank = above_cutoff(spectrum, most)
    rows = keep_leading(rows, rank)
    rows = jnp.where((rows * rows).sum(0, keepdims=True) > 1, rows, 0)
    return Pivoted(rows, position, rank), spectrum
