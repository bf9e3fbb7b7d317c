"""Means and spreads over replicates, in memory that does not grow with their number."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._core.results import describe


class Summary(eqx.Module):
    """The result of `monte_carlo(..., reduce=True)`: pytrees like the trial's.

    Attributes
    ----------
    mean, std, stderr
        Over the finite values of each entry; `std` has divisor `count - 1`, and `stderr`
        is the standard error of `mean`.
    count, nonfinite
        How many values of each entry were finite, and how many were not.
    """

    mean: Any
    std: Any
    stderr: Any
    count: Any
    nonfinite: Any

    def __repr__(self) -> str:
        return describe(self, "mean", "std", "stderr", "count", "nonfinite")


class Tally(NamedTuple):
    """The number of values, their mean, and their sum of squares about it."""

    values: Any
    mean: Any
    squares: Any


def tally_values(values: Array, wanted: Array) -> Tally:
    """Tally the finite `values` of the `wanted` replicates along the first axis."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError("reduce=True needs real results; return real and imaginary parts")
    values = values.astype(values.dtype if values.dtype in ("float32", "float64") else float)
    counted = jnp.isfinite(values) & jnp.expand_dims(wanted, range(1, values.ndim))
    values = jnp.where(counted, values, 0)
    return pool(Tally(counted.astype(values.dtype), values, jnp.zeros_like(values)))


def pool(parts: Tally) -> Tally:
    """Join tallies stacked along their first axis, as NumPy or JAX arrays."""
    values = parts.values.sum(0)
    share = parts.values / values.clip(min=1)[None]
    mean = (share * parts.mean).sum(0)
    # A second pass removes the rounding of the first sum.
    mean = mean + (share * (parts.mean - mean[None])).sum(0)
    apart = parts.mean - mean[None]
    return Tally(values, mean, (parts.squares + parts.values * apart * apart).sum(0))


def summarise(tallies: list[Tally], structure: Any, replicates: int) -> Summary:
    def fields(tally: Tally) -> tuple[Any, ...]:
        xp = tally.mean.__array_namespace__()
        variance = tally.squares / xp.where(tally.values > 1, tally.values - 1, xp.nan)
        mean, count = xp.where(tally.values > 0, tally.mean, xp.nan), tally.values.astype(int)
        return (
            mean,
            variance**0.5,
            (variance / tally.values.clip(min=1)) ** 0.5,
            count,
            replicates - count,
        )

    columns = zip(*map(fields, tallies), strict=True)
    return Summary(*(jax.tree.unflatten(structure, column) for column in columns))
