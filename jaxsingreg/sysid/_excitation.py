"""Find the combinations of regressors that an experiment left (almost) at rest.

`fit` takes its regressors as exact. But a recorded sine or control law is exact only to
the digits logged, and that rounding identifies nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import finite_or_zero, norm, or_one, pad_to, safe_sqrt
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.rank import as_floor, reveal
from .._core.reduce import cpu_chunk, reduce_rows
from .._core.span import span_of

_DIRECTIONS_SHOWN = 5
# A term whose share of a combination is smaller than this is left out of the message.
_NEGLIGIBLE = 1e-3


class Design(NamedTuple):
    """The regressors' spread, their triangle, and how much of each counts as no movement."""

    spread: Array
    triangle: Array
    floor: Array


def summarise(
    x: Array, weights: Array | None, centred: bool, of_size: Array, of_spread: Array
) -> tuple[Array, Design]:
    """The operating point, zero unless `centred`, and the design about it.

    Each column's floor is the larger of the given shares of its size and of its spread.
    """
    counts = jnp.ones_like(x, shape=len(x)) if weights is None else finite_or_zero(weights)
    clean, share = finite_or_zero(x), (counts / or_one(counts.sum()))[:, None]
    mean = (share * clean).sum(0) if centred else jnp.zeros_like(x[0])
    spread = norm(safe_sqrt(share) * (clean - mean[None]))

    def kernel(x: Array, weights: Array | None) -> Array:
        factor = reduce_rows([x], weights, centred).factor[int(centred) :, int(centred) :]
        return pad_to(finite_or_zero(factor), x.shape[2])

    if x.size:
        triangle = run_kernel(kernel, x, weights, cpu_chunk=cpu_chunk(len(x), x.shape[1] + centred))
    else:
        triangle = x[:0]
    floor = as_floor(jnp.maximum(of_size * norm(jnp.stack([mean, spread])), of_spread * spread))
    return mean, Design(spread, triangle, floor)


@jax.jit
def at_rest(design: Design, exact: Array) -> Array:
    """Orthonormal rows for the directions below the floors: the `exact` ones, if that is all."""
    columns = exact.shape[-1]
    if not columns:
        return exact

    def kernel(*args: Any) -> Array:
        triangle, floor = broadcast_lanes(jax.tree.map(in_lanes, args))
        pivoted, _ = reveal(triangle / floor[None], columns)
        return span_of(pivoted, floor, 1.0)[0].relations

    def single(triangle: Array, floor: Array, exact: Array) -> Array:
        rows = run_kernel(kernel, triangle, floor, cpu_chunk=cpu_chunk(columns, columns))
        more = (rows != 0).any(1).sum() > (exact != 0).any(1).sum()
        return lax.stop_gradient(jnp.where(more, rows, exact))

    each = jnp.vectorize(single, signature="(r,r),(r),(r,r)->(r,r)")
    return each(design.triangle, design.floor, exact)


def raise_if_poor(directions: Any, spread: Any, names: tuple[str, ...]) -> None:
    directions, spread = np.asarray(directions), np.asarray(spread)
    poor = directions.any((-2, -1))
    if not poor.any():
        return
    first = tuple(np.argwhere(poor)[0].tolist())
    where = f" in {poor.sum()} of {poor.size} batch members, first {list(first)}" if first else ""
    lines = [_spell(row, spread[first], names) for row in directions[first] if row.any()]
    listing = "".join(f"\n  {line}" for line in lines[:_DIRECTIONS_SHOWN])
    raise ValueError(
        f"poor excitation{where}: the data cannot identify {len(lines)} direction(s), "
        f"because these combinations never vary (all are in `unidentified`):{listing}\n"
        "Use inputs with more frequencies, add dither under feedback, or drop lags "
        "or signals that follow from the others."
    )


def _spell(row: np.ndarray, spread: np.ndarray, names: tuple[str, ...]) -> str:
    share = np.abs(row) * np.where(spread > 0, spread, spread.max() or 1)
    terms = zip(row, names, share > _NEGLIGIBLE * share.max(), strict=True)
    return " ".join(f"{weight:+.4g} {name}" for weight, name, shown in terms if shown)
