"""One-sided Jacobi rotations, in lanes: a singular value decomposition that minds units.

LAPACK finds singular values to eps times the largest. Rotating pairs of columns finds each
to eps times the columns that it combines, and a batch of small problems vectorises.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import (
    finite_or_zero,
    indices,
    norm,
    or_one,
    pad_to,
    product,
    reduce_each,
    transpose,
)
from .._core.batching import where_needed
from .._core.factor import MIN_LANES, complete_qr, identity, invert_order, loop, take_columns
from .._core.truncate import Axes, principal_axes

_MAX_SWEEPS = 40
# Columns whose lengths lie within this factor are served as well by an ordinary SVD.
_SIMILAR_UNITS = 16
# Up to this condition number an ordinary SVD still shows every tie.
_MOST_CONDITION = 64
# Below the first size the shortcut gains too little, and above the second LAPACK is faster.
_SHORTCUT_COLUMNS = 6
_LAPACK_COLUMNS = 18


def singular_pairs(a: Array, basis: Array | None, floor: Array) -> tuple[Array, Array]:
    """The singular values of a square `a`, unsorted, and `basis V` for its right vectors.

    No basis means the identity. See `orthogonalise` for `floor`.
    """
    columns, lanes = a.shape[1:]

    def careful() -> tuple[Array, Array]:
        turned, moved = orthogonalise(a, identity(a, columns) if basis is None else basis, floor)
        return norm(turned), moved

    if columns <= _LAPACK_COLUMNS and (columns < _SHORTCUT_COLUMNS or lanes < MIN_LANES):
        return careful()
    lengths = norm(a)
    similar = lengths.max(0) < _SIMILAR_UNITS * lengths.min(0)
    usable = jnp.where(similar[None, None], a, 0)
    if columns > _LAPACK_COLUMNS:
        sizes, vectors = principal_axes(usable)[0]
    else:
        # Rotating the rows leaves the vectors in plain sight, which halves the work.
        turned, _ = orthogonalise(transpose(usable), a[:0], floor[:0])
        sizes = norm(turned)
        vectors = turned / or_one(sizes)[None]
    # Near zero the shortcut's error, of the order of the longest column's, could matter.
    safe = sizes.min(0) > lengths.max(0) * jnp.finfo(a.dtype).eps ** 0.75
    quick = (sizes, vectors if basis is None else product(basis, vectors))
    return where_needed(~safe, careful, quick)


def left_axes(a: Array, floor: Array) -> Axes:
    """The singular values of a square `a`, largest first, and a full set of left vectors."""

    def careful() -> Axes:
        turned, _ = orthogonalise(a, identity(a, len(a)), floor)
        sizes = norm(turned)
        directions, sizes = sort_columns(-sizes, turned / or_one(sizes)[None], sizes[None])
        return Axes(sizes[0], complete_qr(directions)[0])

    if len(a) <= _LAPACK_COLUMNS:
        return careful()
    axes = principal_axes(finite_or_zero(transpose(a)))[0]
    safe = axes.sizes[-1] > jnp.maximum(axes.sizes[0] / _MOST_CONDITION, floor.sum(0))
    return where_needed(~safe, careful, axes)


def orthogonalise(a: Array, basis: Array, floor: Array) -> tuple[Array, Array]:
    """`a V` with orthogonal columns, and `basis V`, for an orthogonal `V`.

    `floor` is the rounding that each row of `basis` brings into a column. A column that
    holds no more than that comes back as zeros.
    """
    rows, columns = a.shape[:2]
    half, info = -(-columns // 2), jnp.finfo(a.dtype)
    # Fourth powers must not overflow, and small columns need the range below.
    unit = or_one(jnp.abs(a).max(0).max(0)) * 2.0 ** (-3 * info.maxexp // 16)
    floor = (floor / unit[None])[None]
    stack = pad_to(transpose(jnp.concatenate([a / unit[None, None], basis])), 2 * half)

    def clean(stack: Array) -> Array:
        # Rounding cannot be made orthogonal to columns that already span the space.
        rounding = (jnp.abs(stack[:, rows:]) * floor).sum(1, keepdims=True)
        lost = jnp.square(stack[:, :rows]).sum(1, keepdims=True) <= rounding * rounding
        return jnp.where(lost & (indices(stack.shape[1], 3, 1) < rows), 0, stack)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, stack, active = state

        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            stack, moved = _rotate_pairs(state[0], rows, active)
            return stack, state[1] | moved

        still = jnp.zeros_like(stack[:half, 0], bool)
        stack, moved = loop(2 * half - 1, step, (stack, still))
        return done + 1, clean(stack) if len(basis) else stack, moved.any(0)

    start = (jnp.int32(0), stack, jnp.ones_like(stack[0, 0], bool))
    _, stack, _ = lax.while_loop(lambda s: (s[0] < _MAX_SWEEPS) & s[2].any(), sweep, start)
    stack = transpose(stack[:columns])
    return stack[:rows] * unit[None, None], stack[rows:]


def _rotate_pairs(stack: Array, rows: int, active: Array) -> tuple[Array, Array]:
    """Make each column of the first half orthogonal to its partner, then change partners."""
    half, eps = len(stack) // 2, float(jnp.finfo(stack.dtype).eps)
    left, right = stack[:half], stack[half:]
    u, v = left[:, :rows], right[:, :rows]
    uu, vv, uv = reduce_each([u * u, v * v, u * v], jnp.add, axis=1)
    turns = (uv * uv > eps**2 * uu * vv) & active[None]
    difference = (vv - uu) / 2
    radius = jnp.sqrt(difference * difference + uv * uv)
    tan = jnp.where(turns, uv / (difference + jnp.copysign(or_one(radius), difference)), 0)
    cos = 1 / jnp.sqrt(1 + tan * tan)
    # Convergence is quadratic, so a sweep of turns below sqrt(eps) is the last.
    moved = (uv * uv > 16 * eps**2 * uu * vv) & ((tan * tan > eps) | (uv * uv > eps * uu * vv))
    cos, sin = cos[:, None], (cos * tan)[:, None]
    left, right = cos * left - sin * right, sin * left + cos * right
    # A round-robin tournament, after which every column is back in its place.
    order = [left[:1], right[:1], left[1:-1], right[1:], left[-1:]] if half > 1 else [left, right]
    return jnp.concatenate(order), moved & active[None]


def sort_columns(key: Array, *matrices: Array) -> list[Array]:
    """The matrices with their columns in ascending order of `key`, ties as they came."""
    earlier = indices(len(key), 3) < indices(len(key), 3, 1)
    before = (key[:, None] < key[None]) | ((key[:, None] == key[None]) & earlier)
    order = invert_order(before.sum(0, jnp.int32))
    return [take_columns(matrix, order) for matrix in matrices]


def rounding_of(basis: Array, floor: Array) -> Array:
    """The rounding in each combination of variables that a column of `basis` describes."""
    return product(floor[None], jnp.abs(basis))[0]
