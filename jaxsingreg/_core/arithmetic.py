"""Products and norms that are safe in any precision and on any device.

Matrices lead and any further axes trail, so each function serves one problem and a
chunk of problems laid out in lanes (see `batching`).
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this size a product is cheaper as one fused loop than as a library call.
_SHORT = 8


def product(a: Array, b: Array) -> Array:
    """`(i, j, ...) @ (j, k, ...)` at full precision: the package's only product.

    By default GPUs and TPUs round float32 operands to 10 or 7 bits, which would hide
    every exact relation.
    """
    if a.ndim > 2 and 0 < a.shape[1] <= _SHORT and b.shape[1] <= _SHORT:
        return functools.reduce(operator.add, (a[:, j, None] * b[None, j] for j in range(len(b))))
    return jnp.einsum("ij...,jk...->ik...", a, b, precision=lax.Precision.HIGHEST)


def apply(matrix: Array, vector: Array) -> Array:
    """`(i, j, ...) @ (j, ...)`."""
    return product(matrix, vector[:, None])[:, 0]


def transpose(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def gram(rows: Array) -> Array:
    """`rows' rows`, exactly symmetric."""
    return symmetric(product(transpose(rows), rows))


def symmetric(a: Array) -> Array:
    return a / 2 + transpose(a) / 2


def diagonal(a: Array) -> Array:
    return jnp.moveaxis(jnp.diagonal(a), -1, 0)


def or_one(a: Array) -> Array:
    """A safe divisor: `a` where it is positive, else 1."""
    return jnp.where(a > 0, a, 1)


def power_of_two(size: Array) -> Array:
    """`size` without its mantissa, so that dividing by it rounds nothing."""
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(size, f"int{info.bits}")
    exponent = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)
    return jnp.clip(exponent, info.tiny, 1 / info.tiny)


def finite_or_zero(tree: Any) -> Any:
    """Zeros for what is not finite, so that a failure poisons no gradient."""
    return jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, jnp.zeros_like(a)), tree)


def safe_sqrt(a: Array) -> Array:
    """The square root, with value and derivative zero where `a <= 0`."""
    return jnp.where(a <= 0, 0, jnp.sqrt(jnp.where(a <= 0, 1, a)))


def reduce_each(arrays: list[Array], combine: Callable[..., Array], axis: int = 0) -> list[Array]:
    """Reduce several arrays from zero in one pass."""
    zeros = [jnp.zeros((), a.dtype) for a in arrays]
    return list(lax.reduce(arrays, zeros, lambda a, b: list(map(combine, a, b)), (axis,)))


@jax.custom_jvp
def norm(a: Array) -> Array:
    """The Euclidean norm along the first axis, in which no square overflows or vanishes."""
    # Blue's method: sum at three scales at once and read off the one in range.
    info = jnp.finfo(a.dtype)
    up = 2.0 ** (info.maxexp * 5 // 8)
    # The bound stops XLA from squaring the scale on its own.
    scaled = [jnp.minimum(jnp.abs(a) * scale, info.max) for scale in (up, 1, 1 / up)]
    low, middle, high = reduce_each([part * part for part in scaled], jnp.add)
    square = jnp.where(middle < 1 / up, low, jnp.where(middle > up, high, middle))
    return jnp.sqrt(square) * jnp.where(
        middle < 1 / up, 1 / up, jnp.where(middle > up, up, jnp.ones_like(middle))
    )


@norm.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    length = norm(primals[0])
    return length, (primals[0] / or_one(length)[None] * tangents[0]).sum(0)


def indices(length: int, ndim: int, axis: int = 0) -> Array:
    """`arange(length)` along one of `ndim` axes."""
    shape = [length if each == axis else 1 for each in range(ndim)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def keep_leading(a: Array, count: Array, axis: int = 0) -> Array:
    """Zero all but the first `count` rows (or columns); `count` has the lane axes."""
    count = jnp.expand_dims(count, range(a.ndim - count.ndim))
    return jnp.where(indices(a.shape[axis], a.ndim, axis) < count, a, 0)


def pad_to(a: Array, *sizes: int) -> Array:
    """Append zeros until the leading axes have these sizes."""
    widths = [(0, size - have) for size, have in zip(sizes, a.shape, strict=False)]
    return jnp.pad(a, widths + [(0, 0)] * (a.ndim - len(sizes)))
