"""How far many points lie from the mean and from the support, in one pass over them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, indices, pad_to, product, reduce_each
from .._core.batching import in_any_member, map_in_pieces, slice_rows
from .._core.rank import as_floor
from .covariance import Covariance

# A direction that was dropped may be as large as the floor; a point is allowed twice that.
FLOORS_ALLOWED = 2
_CPU_CHUNK_ELEMENTS = 2**17
_CPU_UNSPLIT_ELEMENTS = 2**21


def distances(
    covariance: Covariance, deviations: Callable[..., Array], rows: list[Array], shared: Any
) -> tuple[Array, Array]:
    """Two squared lengths of each row of `deviations(rows, shared)`.

    The first is Mahalanobis's. The second sums over the relations, each measured against
    what the covariance may hide; it is a constant, and NaN for a row that is not finite.
    """
    span, side = covariance.span, len(covariance.floor)
    # The whitener and the relations fill one square between them.
    across = lax.stop_gradient(span.relations[::-1].T)
    hidden = FLOORS_ALLOWED * product(covariance.floor[None], jnp.abs(across))
    inside = indices(side, 2, 1) < span.rank
    weight = jnp.where(inside, 1, 1 / as_floor(lax.stop_gradient(hidden)))
    constants = shared, pad_to(span.whitener, side, side) + across, inside, weight

    def measure(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        shared, basis, inside, weight = constants
        return _split_lengths(product(deviations(rows, shared), basis), inside, weight)

    def at_once(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        finite = jnp.stack([jnp.isfinite(part).all(1) for part in rows]).all(0)
        squares, outside = measure(finite_or_zero(rows), constants)
        return squares, jnp.where(finite, outside, jnp.nan)

    def by_pieces(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        def piece(start: Array, size: int) -> tuple[Array, Array]:
            squares, outside = measure([slice_rows(a, start, size) for a in rows], constants)
            return squares, jnp.where(squares < jnp.inf, outside, jnp.nan)

        count, width = len(rows[0]), sum(a.shape[1] for a in rows)
        is_small = count * width <= _CPU_UNSPLIT_ELEMENTS
        return map_in_pieces(piece, count, count if is_small else piece_rows(width))

    @jax.custom_jvp
    def in_cache(*args: Any) -> tuple[Array, Array]:
        return lax.platform_dependent(*args, cpu=by_pieces, default=at_once)

    # A derivative keeps every temporary anyway.
    in_cache.defjvp(lambda primals, tangents: jax.jvp(at_once, primals, tangents))
    return in_cache(rows, constants)


def piece_rows(columns: int) -> int:
    return _CPU_CHUNK_ELEMENTS // columns + 1


@jax.custom_jvp
def _split_lengths(rotated: Array, inside: Array, weight: Array) -> tuple[Array, Array]:
    square = jnp.square(rotated * weight)
    parts = [jnp.where(inside, square, 0), jnp.where(inside, 0, square)]
    squares, outside = reduce_each(parts, jnp.add, axis=1)
    # Products that overflow in both directions leave NaN.
    return jnp.where(jnp.isnan(squares), jnp.inf, squares), outside


@_split_lengths.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    change = 2 * (jnp.where(primals[1], finite_or_zero(primals[0]), 0) * tangents[0]).sum(1)
    return _split_lengths(*primals), (change, jnp.zeros_like(change))


def unless_plain(is_plain: Array, judge: Callable[..., tuple[Array, Array]], *args: Any) -> Any:
    """`judge(*args)`: what is off the support and what has failed. Skipped if all is plain."""

    def nothing(*_: Any) -> tuple[Array, Array]:
        return jnp.zeros_like(is_plain), jnp.zeros_like(is_plain)

    return lax.cond(in_any_member(~is_plain.all()), judge, nothing, *lax.stop_gradient(args))
