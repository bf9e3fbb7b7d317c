"""Products and norms that are safe in any precision and on any device.

Matrices lead and any further axes trail, so each function serves one problem and a
chunk of problems laid out in lanes (see `batching`).
"""

import jax.numpy as jnp
from jax import Array, lax

# Up to this size a product is cheaper as one fused loop than as a library call.
_SHORT = 8


def product(a: Array, b: Array) -> Array:
    """`(i, j, ...) @ (j, k, ...)` at full precision: the package's only product.

    By default GPUs and TPUs round float32 operands to 10 or 7 bits, which would hide
    every exact relation.
    """
    if a.shape[1] <= _SHORT and b.shape[1] <= _SHORT:
        return (a[:, :, None] * b[None]).sum(1)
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


def safe_sqrt(a: Array) -> Array:
    """The square root, with value and derivative zero where `a <= 0`."""
    return jnp.where(a <= 0, 0, jnp.sqrt(jnp.where(a <= 0, 1, a)))


def norm(a: Array, axis: int = 0) -> Array:
    """The Euclidean norm, rescaled so that no square overflows or vanishes."""
    peak = or_one(jnp.max(jnp.abs(lax.stop_gradient(a)), axis, initial=0))
    return peak * safe_sqrt(jnp.square(a / jnp.expand_dims(peak, axis)).sum(axis))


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
