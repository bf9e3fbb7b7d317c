"""Reduce: turn rows into the triangular factor of `[1 x y]`, deciding nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .arithmetic import or_one
from .batching import DEVICE_CHUNK_ELEMENTS, even_split
from .factor import MIN_LANES, in_lanes, inverse_length

# Rounding grows with the length of a sum, so long columns are factored in blocks.
_BLOCK_ROWS = 512
_BLOCK_ROWS_PER_COLUMN = 24
_CPU_CHUNK_ELEMENTS = 2**19
_CPU_CHUNK_TRIANGLE_ELEMENTS = 2**15
# Gram-Schmidt in lanes beats a LAPACK call per problem up to this size.
_GRAM_SCHMIDT_COLUMNS = 8
_GRAM_SCHMIDT_WORK = 1500
_GRAM_SCHMIDT_LANES = 120


class Triangle(NamedTuple):
    """Rows compressed to a size that does not depend on their number.

    Attributes
    ----------
    factor
        Upper triangular `R`, where `R'R` is the weighted mean of `z z'` over the rows
        `z = [1, x - shift, y - shift]`. Without an intercept there is no leading 1.
    shift
        Roughly the column means, or zeros without an intercept. Subtracting it first
        keeps the digits of a column with a large offset.
    nobs, count
        The sum of the weights, and the number of rows of positive weight.
    """

    factor: Array
    shift: Array
    nobs: Array
    count: Array


def cpu_chunk(rows: int, columns: int) -> int:
    """How many problems of this size to reduce and solve together."""
    if _suits_gram_schmidt(rows, columns):
        return _GRAM_SCHMIDT_LANES
    by_input = _CPU_CHUNK_ELEMENTS // (rows * columns)
    by_triangle = _CPU_CHUNK_TRIANGLE_ELEMENTS // columns**2
    return max(min(by_input, by_triangle), 2)


def _suits_gram_schmidt(rows: int, columns: int) -> bool:
    small = columns <= _GRAM_SCHMIDT_COLUMNS and rows * columns**2 <= _GRAM_SCHMIDT_WORK
    return small and rows >= columns


def reduce_rows(
    parts: Sequence[Array], weights: Array | None, intercept: bool
) -> Triangle:
    """The triangle, in lanes, of a chunk of `(batch, rows, columns)` parts side by side.

    Non-finite data or a negative weight leave a non-finite factor.
    """
    rows, dtype = parts[0].shape[1], parts[0].dtype
    if weights is None:
        share, nobs, count = None, jnp.full(1, rows, dtype), jnp.full(1, rows, jnp.int32)
    else:
        nobs, count = weights.sum(1), (weights > 0).sum(1, jnp.int32)
        share = (weights / or_one(nobs)[:, None])[..., None]
    shifts = [_mean(part, share) for part in parts] if intercept else None
    factor = _factor(parts, share, shifts)
    if weights is None:
        factor *= rows**-0.5
    lanes = factor.shape[-1]
    if shifts is None:
        shift = jnp.zeros_like(factor[0])
    else:
        shift = in_lanes(_side_by_side(shifts, lanes)[:, 0])
    return Triangle(factor, shift, *(jnp.broadcast_to(a, (lanes,)) for a in (nobs, count)))


def _mean(part: Array, share: Array | None) -> Array:
    if share is None:
        return part.mean(1, keepdims=True)
    return jnp.where(share == 0, 0, part * share).sum(1, keepdims=True)


def _side_by_side(parts: Sequence[Array], batch: int) -> Array:
    parts = [jnp.broadcast_to(part, (batch, *part.shape[1:])) for part in parts]
    return jnp.concatenate(parts, axis=2)


def _prepare(
    parts: Sequence[Array], share: Array | None, shifts: Sequence[Array] | None
) -> list[Array]:
    """Shift and weight the rows, with a column of ones in front if shifted."""
    if shifts is not None:
        ones = jnp.ones_like(parts[0], shape=(1, parts[0].shape[1], 1))
        parts = [ones, *(part - shift for part, shift in zip(parts, shifts, strict=True))]
    if share is not None:
        parts = [jnp.where(share == 0, 0, part * jnp.sqrt(share)) for part in parts]
    return list(parts)


def _factor(
    parts: Sequence[Array], share: Array | None, shifts: Sequence[Array] | None
) -> Array:
    rows = parts[0].shape[1]
    columns = sum(part.shape[2] for part in parts) + (shifts is not None)
    batch = max(len(a) for a in jax.tree.leaves((parts, share)))
    block = max(_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN * columns)
    if rows <= block:
        prepared = _prepare(parts, share, shifts)
        if batch >= MIN_LANES and _suits_gram_schmidt(rows, columns):
            return _gram_schmidt(prepared, batch)
        return in_lanes(jnp.linalg.qr(_side_by_side(prepared, batch), mode="r"))

    def stacked(elements: int) -> Array:
        most = max(elements // (batch * block * columns), 2)
        groups, group_rows = even_split(rows, most * block)
        blocks, block_rows = even_split(group_rows, block)
        # Pairs of blocks keep two cores busy.
        blocks, block_rows = even_split(group_rows, -(-group_rows // (blocks + blocks % 2)))
        span = blocks * block_rows

        def reduce_group(index: Array) -> Array:
            start = jnp.minimum(index * group_rows, rows - group_rows)
            own_parts, own_share = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, start, group_rows, 1), (parts, share)
            )
            group = _side_by_side(_prepare(own_parts, own_share, shifts), batch)
            if groups * group_rows > rows:
                fresh = start + jnp.arange(group_rows) >= index * group_rows
                group = jnp.where(fresh[None, :, None], group, 0)
            group = jnp.pad(group, ((0, 0), (0, span - group_rows), (0, 0)))
            group = group.reshape(batch, blocks, block_rows, columns)
            return jnp.linalg.qr(group, mode="r").reshape(batch, -1, columns)

        triangles = lax.map(reduce_group, jnp.arange(groups))
        return _factor([jnp.swapaxes(triangles, 0, 1).reshape(batch, -1, columns)], None, None)

    return lax.platform_dependent(
        cpu=lambda: stacked(_CPU_CHUNK_ELEMENTS),
        default=lambda: stacked(DEVICE_CHUNK_ELEMENTS),
    )


def _gram_schmidt(parts: Sequence[Array], batch: int) -> Array:
    """Modified Gram-Schmidt on `(rows, lanes)` columns; its R is as accurate as QR's."""
    columns = [
        jnp.broadcast_to(part[:, :, index].T, (part.shape[1], batch))
        for part in parts
        for index in range(part.shape[2])
    ]
    peaks = _reduce_each([jnp.abs(column) for column in columns], jnp.maximum)
    scales = [_power_of_two(peak) for peak in peaks]
    columns = [column * (1 / s) for column, s in zip(columns, scales, strict=True)]
    rows = []
    for done in range(len(columns)):
        pivot, *columns = columns
        dots = _reduce_each([pivot * column for column in (pivot, *columns)], jnp.add)
        inverse = inverse_length(dots[0])
        entries = [dot * inverse for dot in dots]
        rows.append(jnp.concatenate([jnp.zeros_like(inverse)] * done + entries))
        columns = [
            column - pivot * (entry * inverse)
            for column, entry in zip(columns, entries[1:], strict=True)
        ]
    return jnp.stack(rows) * jnp.concatenate(scales)[None]


def _reduce_each(columns: list[Array], combine: Callable[[Array, Array], Array]) -> list[Array]:
    """Reduce several columns in one pass over the rows."""
    zeros = [jnp.zeros((), column.dtype) for column in columns]
    totals = lax.reduce(columns, zeros, lambda a, b: list(map(combine, a, b)), (0,))
    return [total[None] for total in totals]


def _power_of_two(size: Array) -> Array:
    """`size` without its mantissa, so that dividing by it rounds nothing."""
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(size, f"int{info.bits}")
    exponent = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)
    return jnp.clip(exponent, info.tiny, 1 / info.tiny)
