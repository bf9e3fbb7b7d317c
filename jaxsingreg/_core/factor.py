"""Factorisations of small matrices in lanes: `(rows, columns, lanes)`.

Many small matrices are worked on entry by entry. Large or few go to LAPACK, whose cost
per call is then repaid. None of this is differentiated, and none of it decides a rank.
The loops stay rolled: unrolled, XLA fuses their steps and recomputes each many times.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arithmetic import diagonal, indices, or_one, pad_to, power_of_two, product, transpose

T = TypeVar("T")

MIN_LANES = 16
_MAX_SIDE = 16
_WIDE = 4


def _entrywise(a: Array) -> bool:
    return a.shape[-1] >= MIN_LANES and a.shape[1] <= _MAX_SIDE


def batch_first(a: Array) -> Array:
    return jnp.moveaxis(a, -1, 0)


def in_lanes(a: Array) -> Array:
    return jnp.moveaxis(a, 0, -1)


def loop(steps: int | Array, step: Callable[[Array, T], T], state: T) -> T:
    """`fori_loop` from zero with an int32 counter."""
    stop = np.int32(steps) if isinstance(steps, int) else steps
    return lax.fori_loop(np.int32(0), stop, step, state)


def row_at(a: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(a, index, axis, False, allow_negative_indices=False)


def set_row(rows: Array, index: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)


def take_columns(a: Array, order: Array) -> Array:
    """Column `order[j, lane]` of each lane as column `j`."""
    if 0 < a.shape[1] * len(order) <= _MAX_SIDE**2 // 4:
        taken = jnp.broadcast_to(a[:, :1], (len(a), *order.shape))
        for column in range(1, a.shape[1]):
            taken = jnp.where((order == column)[None], a[:, column, None], taken)
        # Fused into its users, the chain would be run once for each.
        return lax.optimization_barrier(taken)
    return jnp.take_along_axis(a, order[None], axis=1, mode="promise_in_bounds")


def take_rows(a: Array, order: Array) -> Array:
    return transpose(take_columns(transpose(a), order))


def pick_column(a: Array, column: Array) -> Array:
    return take_columns(a, column[None])[:, 0]


def invert_order(order: Array) -> Array:
    """The inverse of each lane's permutation."""
    if len(order) > _MAX_SIDE:
        return jnp.argsort(order, axis=0).astype(jnp.int32)
    matches = order[:, None] == indices(len(order), 3, 1)
    return jnp.where(matches, indices(len(order), 3), 0).sum(0, jnp.int32)


def first_largest(score: Array) -> Array:
    """`argmax` along the first axis, in a form that XLA vectorises."""
    best = score == score.max(0, keepdims=True)
    return jnp.where(best, indices(len(score), score.ndim), len(score) - 1).min(0)


def inverse_length(square: Array) -> Array:
    """`1 / sqrt(square)`, or zero where underflow has made the square unreliable."""
    info = jnp.finfo(square.dtype)
    return jnp.where(square > info.tiny / info.eps**2, 1 / jnp.sqrt(or_one(square)), 0)


def normalised(vector: Array) -> Array:
    return vector * inverse_length((vector * vector).sum(0, keepdims=True))


def project_out(a: Array, column: Array) -> tuple[Array, Array]:
    """One step of modified Gram-Schmidt: the remainder and the new triangle row."""
    direction = normalised(pick_column(a, column))[:, None]
    row = (direction * a).sum(0)
    return a - direction * row[None], row


def gram_schmidt_triangle(a: Array) -> Array:
    """The R of modified Gram-Schmidt, which is as stable as that of Householder QR."""
    side = a.shape[1]
    scale = power_of_two(jnp.abs(a).max(0, keepdims=True))

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, row = project_out(state[0], jnp.full_like(scale[0, 0], index, jnp.int32))
        return a, set_row(state[1], index, jnp.where(indices(side, 2) >= index, row, 0))

    return loop(side, step, (a * (1 / scale), jnp.zeros_like(a[:side])))[1] * scale


def unplaced(like: Array) -> Array:
    """The places of columns before pivoting starts: all -1."""
    return jnp.full_like(like, -1, jnp.int32)


def place(position: Array, column: Array, index: Array) -> Array:
    return jnp.where(indices(len(position), 2) == column[None], index, position)


def place_the_rest(position: Array) -> Array:
    """Line up the columns that were never pivots behind those that were."""
    spare = position < 0
    behind = position.max(0, keepdims=True, initial=-1) + jnp.cumsum(spare, 0, jnp.int32)
    return jnp.where(spare, behind, position)


def pivoted_triangle(a: Array) -> tuple[Array, Array]:
    """QR with column pivoting: the rows of R, and each column's place as a pivot.

    Columns stay where they are, so R is triangular once they are sorted by place.
    Its pivots are not negative.
    """
    if _entrywise(a):
        return _pivoted_by_gram_schmidt(a)
    # JAX has pivoted QR on the CPU alone.
    return lax.platform_dependent(a, cpu=_pivoted_by_lapack, default=_pivoted_by_gram_schmidt)


def _pivoted_by_gram_schmidt(a: Array) -> tuple[Array, Array]:
    def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, rows, position = state
        column = first_largest(jnp.where(position < 0, (a * a).sum(0), -1))
        a, row = project_out(a, column)
        rows = set_row(rows, index, jnp.where(position < 0, row, 0))
        return a, rows, place(position, column, index)

    steps = min(a.shape[:2])
    _, rows, position = loop(steps, step, (a, jnp.zeros_like(a[:steps]), unplaced(a[0])))
    return rows, position if steps == a.shape[1] else place_the_rest(position)


def _pivoted_by_lapack(a: Array) -> tuple[Array, Array]:
    rows, order = jax.scipy.linalg.qr(batch_first(a), mode="r", pivoting=True)
    rows = in_lanes(rows)[: min(a.shape[:2])]
    rows = jnp.where(diagonal(rows)[:, None] < 0, -rows, rows)
    position = invert_order(in_lanes(order))
    return take_columns(rows, position), position


def triangle(a: Array) -> Array:
    """The R of a QR factorisation. No square of an entry may overflow."""
    if _entrywise(a) and len(a) <= _MAX_SIDE:
        return _householder(a)[0]
    return in_lanes(lapack_triangle(batch_first(a)))


def lapack_triangle(a: Array) -> Array:
    """The R of each `(..., rows, columns)` matrix."""
    rows, columns = a.shape[-2:]
    if rows < _MAX_SIDE or columns < _WIDE * rows:
        return jnp.linalg.qr(a, mode="r")
    # LAPACK would sweep all the columns once for each row; one product does it at once.
    q, r = jnp.linalg.qr(a[..., :rows])
    rest = jnp.vectorize(product, signature="(i,j),(j,k)->(i,k)")(q.mT, a[..., rows:])
    return jnp.concatenate([r, rest], axis=-1)


def complete_qr(a: Array, thin: bool = False) -> tuple[Array, Array]:
    """A square Q, or if `thin` its leading columns, and a square R for a tall matrix."""
    if not _entrywise(transpose(a)):
        q, r = jnp.linalg.qr(batch_first(a), mode="reduced" if thin else "complete")
        return in_lanes(q), in_lanes(r)[: a.shape[1]]
    r, reflectors = _householder(a)

    def step(done: Array, q: Array) -> Array:
        return _reflect(q, row_at(reflectors, len(reflectors) - 1 - done))

    return loop(len(reflectors), step, identity(a, len(a))[:, : a.shape[1 if thin else 0]]), r


def identity(like: Array, side: int) -> Array:
    eye = (indices(side, 3) == indices(side, 3, 1)).astype(like.dtype)
    return eye + jnp.zeros_like(like, shape=(side, side, like.shape[-1]))


def _reflect(a: Array, reflector: Array) -> Array:
    return a - reflector[:, None] * (reflector[:, None] * a).sum(0, keepdims=True)


def _householder(a: Array) -> tuple[Array, Array]:
    """R, and reflectors of length sqrt(2), or zero for a zero column."""
    steps, rows = min(a.shape[:2]), indices(len(a), 2)

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, reflectors = state
        column = jnp.where(rows >= index, row_at(a, index, axis=1), 0)
        inverse = inverse_length((column * column).sum(0, keepdims=True))
        head = row_at(column, index)[None] * inverse
        shifted = head + jnp.copysign(jnp.sign(inverse), head)
        reflector = jnp.where(rows == index, shifted, column * inverse)
        reflector *= 1 / jnp.sqrt(1 + jnp.abs(head))
        return _reflect(a, reflector), set_row(reflectors, index, reflector)

    a, reflectors = loop(steps, step, (a, jnp.zeros_like(transpose(a)[:steps])))
    upper = indices(steps, 3) <= indices(a.shape[1], 3, 1)
    return jnp.where(upper, a[:steps], 0), reflectors


def solve_upper(upper: Array, right: Array) -> Array:
    """Back-substitution."""
    if right.size == 0:
        return right
    if not _entrywise(upper):
        return in_lanes(
            lax.linalg.triangular_solve(batch_first(upper), batch_first(right), left_side=True)
        )
    side = len(upper)
    pivots = diagonal(upper)[:, None]
    strict = jnp.where(indices(side, 3) < indices(side, 3, 1), upper / pivots, 0)

    def step(done: Array, right: Array) -> Array:
        index = side - 1 - done
        return right - row_at(strict, index, 1)[:, None] * row_at(right, index)[None]

    return loop(side - 1, step, right / pivots)


def solve_leading(upper: Array, right: Array, rank: Array) -> Array:
    """Back-substitution in the leading `rank` rows and columns; other rows are zero."""
    side = len(upper)
    used = indices(side, 3) < rank[None, None]
    upper = jnp.where(used & transpose(used), upper[:, :side], identity(upper, side))
    return solve_upper(upper, jnp.where(used, right, 0))


def scatter_rows(rows: Array, position: Array) -> Array:
    """Undo pivoting: row `j` is row `position[j]`, or zero if there is none."""
    return take_rows(pad_to(rows, len(position)), position)
