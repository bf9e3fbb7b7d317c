"""Linear conditions that may repeat or contradict each other or an exact relation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, gram, norm, or_one, pad_to, product
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.rank import reveal
from .._core.span import Span, differentiable_span, span_of_triangle

_CPU_CHUNK_ELEMENTS = 2**14
_SHORT_BITS = 12


class Conditions(NamedTuple):
    """The conditions `rows @ z = gap`, sorted into those that bind and those that repeat.

    Attributes
    ----------
    binding
        Combinations of the conditions whose rows are orthonormal; zero past `rank`.
    repeats
        Combinations whose rows cancel to within rounding.
    """

    rank: Array
    binding: Array
    repeats: Array

    def agree(self, gap: Array, error: Array) -> Array:
        """Whether each column of `gap`, known to within `error`, can be met."""
        # What is left of a cancelled row is at most 1, and acts on the whole solution.
        allowed = norm(product(self.binding, gap))[None]
        allowed += jax.vmap(lambda row: norm(row[:, None] * error))(self.repeats)
        return (jnp.abs(product(self.repeats, gap)) <= allowed).all()


def rounding_in(given: Array, cutoff: float, least: float) -> Array:
    """`cutoff`, that of the dtype `given` came in; or `least` if it holds only short numbers.

    Weights such as 1 and -0.5 are exact in float32, and must not blur a float64 fit.
    """
    given = lax.stop_gradient(given)
    is_short = lax.reduce_precision(given, jnp.finfo(given.dtype).nexp, _SHORT_BITS) == given
    return jnp.where(is_short.all(), least, max(cutoff, least)).astype(given.dtype)


def sort_conditions(rows: Array, floor: Array, most: Array | None = None) -> Conditions:
    """Sort `(k, m)` rows, each of which may be wrong by a vector as long as its `floor`."""
    floor = or_one(lax.stop_gradient(floor))
    scaled = finite_or_zero(pad_to(rows.T / floor[None], max(rows.shape[1], 1)))

    def kernel(*args: Array) -> Span:
        scaled, most = broadcast_lanes(jax.tree.map(in_lanes, args))
        return span_of_triangle(reveal(scaled, most)[0])

    most = jnp.int32(min(scaled.shape)) if most is None else most
    span = run_kernel(kernel, scaled, most, cpu_chunk=max(_CPU_CHUNK_ELEMENTS // scaled.size, 2))
    span = differentiable_span(span, gram(scaled), jnp.ones_like(floor))
    binding = pad_to(span.whitener.T, len(floor))
    return Conditions(span.rank, binding / floor[None], span.relations / floor[None])
