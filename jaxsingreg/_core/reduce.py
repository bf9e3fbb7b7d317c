"""Reduce: turn rows into the triangular factor of `[1 x y]`, deciding nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arithmetic import norm, or_one, pad_to, power_of_two, product, reduce_each, transpose
from .batching import DEVICE_CHUNK_ELEMENTS, even_split, map_in_pieces, slice_rows
from .factor import MIN_LANES, gram_schmidt_triangle, in_lanes, inverse_length, lapack_triangle

# Rounding grows with the length of a sum, so long columns are factored in blocks.
_BLOCK_ROWS = 1400
_BLOCK_ROWS_PER_COLUMN = 32
_ALIGNMENT = 8
# jax 0.10 calls SciPy's OpenBLAS, whose threads fight XLA's on larger blocks than this.
_UNTHREADED_ELEMENTS = 8192
# Sums this short need no mixing. LAPACK keeps several partial sums, so its are longer.
_UNMIXED_ROWS = 24
_UNMIXED_LAPACK_ROWS = 104
_CPU_CHUNK_ELEMENTS = 2**19
# Larger chunks make XLA thread the small products with a shared design, which costs more.
_CPU_CHUNK_TRIANGLE_ELEMENTS = 12_000
# Up to this size Gram-Schmidt beats a LAPACK call per problem, and it rounds a little less.
_GRAM_SCHMIDT_COLUMNS = 8
_GRAM_SCHMIDT_ROWS = 64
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
    nobs, rows_used
        The sum of the weights, and the number of rows of positive weight.
    """

    factor: Array
    shift: Array
    nobs: Array
    rows_used: Array


class Centred(NamedTuple):
    """The triangle of the centred columns, their means, and their sizes about each centre.

    Without an intercept the means are zero. Where the rows were not finite, all is zero.
    """

    factor: Array
    mean: Array
    spread: Array
    scale: Array
    failed: Array


def centred(triangle: Triangle, intercept: bool) -> Centred:
    factor, mean = triangle.factor, triangle.shift
    if intercept:
        mean += factor[0, 1:] / jnp.where(factor[:1, 0] == 0, 1, factor[:1, 0])
        factor = pad_to(factor[1:, 1:], max(len(factor) - 1, 1))
    spread = norm(factor)
    scale = norm(jnp.stack([spread, mean])) if intercept else spread
    failed = ~jnp.isfinite(scale).all(0) | ~jnp.isfinite(triangle.nobs)
    # LAPACK may hang on an infinity, so a failed member goes on as zeros.
    factor, mean, spread, scale = (
        jnp.where(jnp.broadcast_to(failed, a.shape), 0, a) for a in (factor, mean, spread, scale)
    )
    return Centred(factor, mean, spread, scale, failed)


def cpu_chunk(rows: int, columns: int) -> int:
    """How many problems of this size to reduce and solve together."""
    if _suits_gram_schmidt(rows, columns):
        return _GRAM_SCHMIDT_LANES
    by_input = _CPU_CHUNK_ELEMENTS // (rows * columns)
    by_triangle = max(_CPU_CHUNK_TRIANGLE_ELEMENTS // columns**2, 3 * MIN_LANES)
    # Two problems, or two blocks of one, keep two cores busy.
    fewest = 1 if rows > _block_rows(columns) else 2
    return max(min(by_input, by_triangle), fewest)


def _suits_gram_schmidt(rows: int, columns: int) -> bool:
    small = columns <= _GRAM_SCHMIDT_COLUMNS and rows * columns**2 <= _GRAM_SCHMIDT_WORK
    return small and columns <= rows <= _GRAM_SCHMIDT_ROWS


def reduce_rows(parts: Sequence[Array], weights: Array | None, intercept: bool) -> Triangle:
    """The triangle, in lanes, of a chunk of `(batch, rows, columns)` parts side by side.

    Non-finite data or a negative weight leave a non-finite factor.
    """
    rows, dtype = parts[0].shape[1], parts[0].dtype
    if weights is None:
        share, nobs, count = (None, jnp.full(1, rows, dtype), jnp.full(1, rows, jnp.int32))
    else:
        nobs, count = weights.sum(1), (weights > 0).sum(1, jnp.int32)
        share = (weights / or_one(nobs)[:, None])[..., None]
    shifts = _means(parts, share) if intercept else None
    factor = _factor(parts, share, shifts)
    if weights is None:
        factor *= rows**-0.5
    lanes = factor.shape[-1]
    if shifts is None:
        shift = jnp.zeros_like(factor[0])
    else:
        shift = in_lanes(_side_by_side(shifts, lanes)[:, 0])
    return Triangle(factor, shift, *(jnp.broadcast_to(a, (lanes,)) for a in (nobs, count)))


def triangle_of_rows(rows: Array) -> Array:
    """The R of one `(rows, columns)` matrix."""
    return _factor([rows[None]], None, None)[..., 0]


def mean_of_rows(part: Array, share: Array | None) -> Array:
    if share is None:
        return _rounded(part.mean(-2, keepdims=True))
    return _rounded(jnp.where(share == 0, 0, part * share).sum(-2, keepdims=True))


def _rounded(shift: Array) -> Array:
    # Left to be fused into a multiply-add, a shift would differ from use to use.
    info = jnp.finfo(shift.dtype)
    return lax.reduce_precision(shift, info.nexp, info.nmant - 1)


def _means(parts: Sequence[Array], share: Array | None) -> list[Array]:
    def sums(parts: Sequence[Array], share: Array | None) -> list[Array]:
        return [mean_of_rows(part, share) for part in parts]

    if share is None or share.shape[1] <= _BLOCK_ROWS:
        return sums(parts, share)
    # Weighting all the rows at once would copy them.
    blocks, (rest, rest_share) = _by_blocks(sums, parts, share, _BLOCK_ROWS)
    joined = zip(blocks, sums(rest, rest_share), strict=True)
    return [_rounded(block.sum(1) + last) for block, last in joined]


def _side_by_side(parts: Sequence[Array], batch: int) -> Array:
    parts = [jnp.broadcast_to(part, (batch, *part.shape[1:])) for part in parts]
    return jnp.concatenate(parts, axis=-1)


def _prepare(
    parts: Sequence[Array], share: Array | None, shifts: Sequence[Array] | None
) -> list[Array]:
    """Shift and weight the rows, with a column of ones in front if shifted."""
    if shifts is not None:
        ones = jnp.ones_like(parts[0], shape=(1, *parts[0].shape[1:-1], 1))
        parts = [ones, *(part - shift for part, shift in zip(parts, shifts, strict=True))]
    if share is not None:
        parts = [jnp.where(share == 0, 0, part * jnp.sqrt(share)) for part in parts]
    return list(parts)


def _mix(rows: Array, harmless: int) -> Array:
    """Rotate pairs of rows by irregular angles, which changes no triangle.

    A sum of equal terms, as from a constant or an indicator, rounds the same way at
    every step and errs by 100 eps in 2000 rows. Unequal terms err by about 3 eps.
    """
    *batch, count, columns = rows.shape
    if count <= harmless:
        return rows
    pairs = count // 2
    angle = 2 * np.pi * (np.arange(1, pairs + 1) ** 2 * math.sqrt(2) % 1)
    cos, sin = np.cos(angle), np.sin(angle)
    shape = (*[1] * len(batch), pairs, 2, 1)
    first, second = (
        np.stack(column, 1).reshape(shape).astype(rows.dtype)
        for column in ((cos, -sin), (sin, cos))
    )
    paired = rows[..., : 2 * pairs, :].reshape(*batch, pairs, 2, columns)
    mixed = paired[..., :1, :] * first + paired[..., 1:, :] * second
    mixed = mixed.reshape(*batch, 2 * pairs, columns)
    return jnp.concatenate([mixed, rows[..., 2 * pairs :, :]], axis=-2)


def _householder(parts: Sequence[Array], batch: int) -> Array:
    """The R of `(batch, ..., rows, columns)` parts; shared ones are factored once."""
    parts = [_mix(part, _UNMIXED_LAPACK_ROWS) for part in parts]
    shared = list(itertools.takewhile(lambda part: len(part) < batch, parts))
    width = sum(part.shape[-1] for part in shared)
    if width < 2 or width >= parts[0].shape[-2]:
        return lapack_triangle(_side_by_side(parts, batch))

    basis, leading = jnp.linalg.qr(_side_by_side(shared, 1)[0])

    def finish(basis: Array, leading: Array, own: Array) -> Array:
        inside = product(own.T, basis)
        outside = jnp.linalg.qr((own.T - product(inside, basis.T)).T, mode="r")
        top = jnp.concatenate([leading, inside.T], axis=1)
        return jnp.concatenate([top, jnp.pad(outside, ((0, 0), (width, 0)))])

    each = jax.vmap(finish) if basis.ndim == 3 else finish
    own = _side_by_side(parts[len(shared) :], batch)
    return jax.vmap(each, (None, None, 0))(basis, leading, own)


def _block_rows(columns: int) -> int:
    unthreaded = _UNTHREADED_ELEMENTS // columns
    if jax.__version_info__ < (0, 11) and 4 * columns <= unthreaded < _BLOCK_ROWS:
        return unthreaded
    return max(_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN * columns)


def _factor(parts: Sequence[Array], share: Array | None, shifts: Sequence[Array] | None) -> Array:
    rows = parts[0].shape[1]
    columns = sum(part.shape[2] for part in parts) + (shifts is not None)
    batch = max(len(a) for a in jax.tree.leaves((parts, share)))
    if rows <= _block_rows(columns):
        prepared = _prepare(parts, share, shifts)
        if not _suits_gram_schmidt(rows, columns):
            return in_lanes(_householder(prepared, batch))
        mixed = [_mix(part, _UNMIXED_ROWS) for part in prepared]
        if batch >= MIN_LANES:
            return _gram_schmidt(mixed, batch)
        return gram_schmidt_triangle(in_lanes(_side_by_side(mixed, batch)))

    def triangles(parts: Sequence[Array], share: Array | None) -> Array:
        centres = shifts and [shift[:, None] for shift in shifts]
        return _householder(_prepare(parts, share, centres), batch)

    stacked, (rest, rest_share) = _by_blocks(triangles, parts, share, _block_rows(columns))
    rest = _side_by_side(_prepare(rest, rest_share, shifts), batch)
    return _factor([jnp.concatenate([stacked.reshape(batch, -1, columns), rest], 1)], None, None)


def _by_blocks(
    function: Callable[[Sequence[Array], Array | None], Any],
    parts: Sequence[Array],
    share: Array | None,
    most: int,
) -> tuple[Any, Any]:
    """Map over `(batch, blocks, rows, columns)` groups; and the few rows left over."""
    rows, arrays = parts[0].shape[1], jax.tree.leaves((parts, share))
    # LAPACK is fastest on aligned columns.
    block = rows // even_split(rows, most)[0] // _ALIGNMENT * _ALIGNMENT
    blocks = rows // block
    block_elements = block * max(map(len, arrays)) * sum(a.shape[2] for a in arrays)

    def group(start: Array, count: int) -> Any:
        def cut(a: Array) -> Array:
            if len(a) == 1:
                rows = slice_rows(a[0], start * block, count * block)
            else:
                rows = lax.dynamic_slice_in_dim(a, start * block, count * block, 1)
            return rows.reshape(len(a), count, block, a.shape[2])

        result = function(jax.tree.map(cut, parts), jax.tree.map(cut, share))
        return jax.tree.map(transpose, result)

    results = lax.platform_dependent(
        cpu=lambda: map_in_pieces(group, blocks, max(_CPU_CHUNK_ELEMENTS // block_elements, 2)),
        default=lambda: map_in_pieces(group, blocks, DEVICE_CHUNK_ELEMENTS // block_elements),
    )
    rest = jax.tree.map(lambda a: a[:, blocks * block :], (parts, share))
    return jax.tree.map(transpose, results), rest


def _gram_schmidt(parts: Sequence[Array], batch: int) -> Array:
    """`gram_schmidt_triangle` written out by columns: twice as fast, slower to compile."""
    columns = [
        jnp.broadcast_to(part[:, :, index].T, (part.shape[1], batch))
        for part in parts
        for index in range(part.shape[2])
    ]
    peaks = reduce_each([jnp.abs(column) for column in columns], jnp.maximum)
    scales = [power_of_two(peak)[None] for peak in peaks]
    columns = [column * (1 / s) for column, s in zip(columns, scales, strict=True)]
    rows = []
    for done in range(len(columns)):
        # Every use of a column must see the same rounding, so none is recomputed.
        pivot, *columns = lax.optimization_barrier(columns)
        dots = reduce_each([pivot * column for column in (pivot, *columns)], jnp.add)
        inverse = inverse_length(dots[0])[None]
        entries = [dot[None] * inverse for dot in dots]
        rows.append(jnp.concatenate([jnp.zeros_like(inverse)] * done + entries))
        columns = [
            column - pivot * (entry * inverse)
            for column, entry in zip(columns, entries[1:], strict=True)
        ]
    return jnp.stack(rows) * jnp.concatenate(scales)[None]
