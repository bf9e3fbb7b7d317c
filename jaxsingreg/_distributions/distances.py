"""How far many points lie from the mean and from the support, in one pass over them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, indices, pad_to, product
from .._core.batching import in_any_member, map_in_pieces, slice_rows
from .covariance import Covariance

# A direction that was dropped may be as large as the floor; a point is allowed twice that.
FLOORS_ALLOWED = 2
_CPU_CHUNK_ELEMENTS = 2**17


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
    constants = shared, pad_to(span.whitener, side, side) + across, inside, hidden

    def measure(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        shared, basis, inside, hidden = constants
        rotated = product(deviations(rows, shared), basis)
        outside = lax.stop_gradient(rotated / jnp.maximum(hidden, jnp.finfo(hidden.dtype).tiny))
        squares = jnp.square(jnp.where(inside, rotated, 0)).sum(1)
        return squares, jnp.square(jnp.where(inside, 0, outside)).sum(1)

    def at_once(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        finite = jnp.stack([jnp.isfinite(part).all(1) for part in rows]).all(0)
        squares, outside = measure(finite_or_zero(rows), constants)
        return squares, jnp.where(finite, outside, jnp.nan)

    count, most = len(rows[0]), max(_CPU_CHUNK_ELEMENTS // sum(a.shape[1] for a in rows), 256)
    if count <= most:
        return at_once(rows, constants)

    def by_pieces(rows: list[Array], constants: Any) -> tuple[Array, Array]:
        def piece(start: Array, size: int) -> tuple[Array, Array]:
            squares, outside = measure([slice_rows(a, start, size) for a in rows], constants)
            is_nan = jnp.isnan(squares)
            return jnp.where(is_nan, 0, squares), jnp.where(squares < jnp.inf, outside, jnp.nan)

        return map_in_pieces(piece, count, most)

    @jax.custom_jvp
    def in_cache(*args: Any) -> tuple[Array, Array]:
        return lax.platform_dependent(*args, cpu=by_pieces, default=at_once)

    # A derivative keeps every temporary anyway.
    in_cache.defjvp(lambda primals, tangents: jax.jvp(at_once, primals, tangents))
    return in_cache(rows, constants)


def unless_plain(is_plain: Array, judge: Callable[..., tuple[Array, Array]], *args: Any) -> Any:
    """`judge(*args)`: what is off the support and what has failed. Skipped if all is plain."""

    def nothing(*_: Any) -> tuple[Array, Array]:
        return jnp.zeros_like(is_plain), jnp.zeros_like(is_plain)

    return lax.cond(in_any_member(~is_plain.all()), judge, nothing, *lax.stop_gradient(args))
