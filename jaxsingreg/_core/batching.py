"""Run a kernel under `jax.vmap` a chunk of problems at a time.

Plain `vmap` would put the batch first and make every temporary as large as the whole
batch. Kernels instead get cache-sized chunks and work in *lanes*: with the batch as
the last axis, a step on one small matrix entry is a vector operation.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .mesh import where_the_batch_lies
from .tangents import opaque

T = TypeVar("T")

# Devices want few large launches; this only bounds their temporaries.
DEVICE_CHUNK_ELEMENTS = 2**26


def run_kernel(kernel: Callable[..., T], *args: Any, cpu_chunk: int) -> T:
    """Apply `kernel` to one problem, or under `vmap` to all. Its result is a constant.

    The kernel's arguments have a leading batch axis, of length 1 where the batch shares
    them. Its results have a trailing one.
    """
    elements = max(sum(leaf.size for leaf in jax.tree.leaves(args)), 1)
    device_chunk = max(DEVICE_CHUNK_ELEMENTS // elements, 1)

    def with_batch_axes(depth: int) -> Callable[..., T]:
        def run(*args: Any) -> T:
            batch = np.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(args)))
            if math.prod(batch) <= min(cpu_chunk, device_chunk):
                return _in_chunks(kernel, args, batch, cpu_chunk)
            return lax.platform_dependent(
                cpu=lambda: _in_chunks(kernel, args, batch, cpu_chunk),
                default=lambda: _in_chunks(kernel, args, batch, device_chunk),
            )

        call = custom_vmap(lambda *args: where_the_batch_lies(run, args, depth))

        @call.def_vmap
        def _(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
            args = jax.tree.map(
                lambda leaf, has_axis: leaf if has_axis else leaf[None], args, tuple(batched)
            )
            result = with_batch_axes(depth + 1)(*args)
            return result, jax.tree.map(lambda _: True, result)

        return call

    return opaque(with_batch_axes(0), *args)


def even_split(count: int, most: int) -> tuple[int, int]:
    """The number and size of the fewest equal pieces that cover `count`."""
    pieces = -(-count // max(most, 1))
    return pieces, -(-count // max(pieces, 1))


def _in_chunks(
    kernel: Callable[..., T], args: tuple[Any, ...], batch: tuple[int, ...], most: int
) -> T:
    members = math.prod(batch)
    if members == 0:
        single = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((1, *a.shape[len(batch) :]), a.dtype), args
        )
        shapes = jax.eval_shape(kernel, *single)
        return jax.tree.map(lambda a: jnp.zeros(batch + a.shape[:-1], a.dtype), shapes)

    def run(start: Array, size: int) -> T:
        result = kernel(*jax.tree.map(lambda a: _take(a, batch, start, size), args))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), result)

    results = map_in_pieces(run, members, most)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def map_in_pieces(compute: Callable[[Array, int], T], count: int, most: int) -> T:
    """Join `compute(start, size)` over equal pieces of at most `most` out of `count`."""
    pieces, size = even_split(count, most)
    first = jnp.zeros((), int)
    if pieces == 1:
        return compute(first, size)
    piece = jax.jit(lambda start: compute(start, size))

    def store(index: Array, results: T) -> T:
        # The last piece overlaps its neighbour, so nothing is padded or copied.
        start = jnp.minimum(index * size, count - size).astype(first.dtype)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(
                whole, part, start, 0, allow_negative_indices=False
            ),
            results,
            piece(start),
        )

    # This call is never run: it gives the shapes, and their types under shard_map.
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(count, *a.shape[1:])), piece(first))
    return lax.fori_loop(0, pieces, store, empty)


def _take(leaf: Array, batch: tuple[int, ...], start: Array, size: int) -> Array:
    own, core = leaf.shape[: len(batch)], leaf.shape[len(batch) :]
    flat = leaf.reshape(math.prod(own), *core)
    if len(flat) == 1:
        return flat
    if own == batch:
        return slice_rows(flat, start, size)
    # Nested maps share this argument along some axes only.
    position = jnp.unravel_index(start + jnp.arange(size), batch)
    return flat[jnp.ravel_multi_index(position, own, mode="clip")]


def broadcast_lanes(tree: T) -> T:
    """Give what the chunk shares as many lanes as the rest."""
    lanes = max(leaf.shape[-1] for leaf in jax.tree.leaves(tree))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lanes)), tree)


def choose(condition: Array, a: T, b: T) -> T:
    """`a` in the lanes where the condition holds, and `b` in the others."""
    return jax.tree.map(lambda x, y: lax.select(jnp.broadcast_to(condition, x.shape), x, y), a, b)


def where_needed(needed: Array, careful: Callable[[], T], quick: T) -> T:
    """`careful()` in the lanes that need it, run only if some lane does.

    Choosing lane by lane keeps a member's bits independent of its neighbours.
    """

    return lax.cond(needed.any(), lambda: choose(needed, careful(), quick), lambda: quick)


@custom_vmap
def in_any_member(needed: Array) -> Array:
    """Whether any member of the batch needs it, so that a `cond` on it stays a branch."""
    return needed


@in_any_member.def_vmap
def _(_size: int, _batched: list[bool], needed: Array) -> tuple[Array, bool]:
    return in_any_member(needed.any(0)), False


def slice_rows(a: Array, start: Array, size: int) -> Array:
    """`a[start : start + size]`, for use in a loop."""
    # Sliced as a matrix, XLA would change the layout of all of `a` before the loop.
    width = math.prod(a.shape[1:])
    if a.size >= 2**31:
        return lax.dynamic_slice_in_dim(a, start, size)
    flat = lax.dynamic_slice_in_dim(
        a.ravel(), start * width, size * width, allow_negative_indices=False
    )
    return flat.reshape(size, *a.shape[1:])
