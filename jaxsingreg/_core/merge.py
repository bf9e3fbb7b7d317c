"""Join the triangles of separate rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .arithmetic import indices, or_one, pad_to
from .reduce import Triangle, mean_of_rows, triangle_of_rows

# Every merge rounds the whole triangle, so a long chain of them would reach the cutoff.
# A tier instead takes this many, then moves up: a billion chunks fill six tiers.
_TIERS, _MERGES_PER_TIER = 6, 32
# Beyond this, the number of rows limits no rank.
_MOST_ROWS_COUNTED = 2**30


class Tiers(NamedTuple):
    """Stacked triangles of disjoint rows, and how many parts each has taken in."""

    triangles: Triangle
    loads: Array


def combine(parts: Triangle) -> Triangle:
    """One triangle for square triangles stacked along their first axis."""
    nobs = parts.nobs.sum()
    share = (parts.nobs / or_one(nobs))[:, None, None]
    factor, shift = parts.factor, parts.shift[0]
    if factor.shape[-1] > len(shift):
        shift = mean_of_rows(parts.shift[None], share[None, :, 0])[0, 0]
        factor = factor.at[:, 0, 1:].add(factor[:, 0, :1] * (parts.shift - shift[None]))
    rows = (factor * jnp.sqrt(share)).reshape(-1, factor.shape[-1])
    count = jnp.minimum(parts.rows_used.astype(nobs.dtype).sum(), _MOST_ROWS_COUNTED)
    return Triangle(triangle_of_rows(rows), shift, nobs, count.astype(jnp.int32))


def one_tier(triangle: Triangle) -> Tiers:
    stacked = jax.tree.map(lambda a: pad_to(a[None], _TIERS), triangle)
    return Tiers(stacked, (indices(_TIERS, 1) == 0).astype(jnp.int32))


def merge_tiers(a: Tiers, b: Tiers) -> Tiers:
    """Add tier to tier with a carry, as digits are added."""

    def add(carry: Tiers, inputs: tuple[Tiers, Tiers, Array]) -> tuple[Tiers, Tiers]:
        parts, loads = jax.tree.map(lambda *each: jnp.stack(each), carry, *inputs[:2])
        only = jax.tree.map(lambda part: part[loads.argmax()], parts)
        triangle = lax.cond((loads > 0).sum() > 1, combine, lambda _: only, parts)
        load = loads.sum(dtype=jnp.int32)
        full = (load >= _MERGES_PER_TIER) & ~inputs[2]
        return _if(full, Tiers(triangle, jnp.ones_like(load))), _if(~full, Tiers(triangle, load))

    nothing = jax.tree.map(lambda part: jnp.zeros_like(part[0]), a)
    return lax.scan(add, nothing, (a, b, indices(_TIERS, 1) == _TIERS - 1))[1]


def _if(condition: Array, tier: Tiers) -> Tiers:
    return jax.tree.map(lambda part: jnp.where(condition, part, jnp.zeros_like(part)), tier)
