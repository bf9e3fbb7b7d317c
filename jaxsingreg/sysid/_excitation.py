"""Find the combinations of regressors that an experiment left (almost) at rest.

`fit` takes its regressors as exact. But a recorded sine or control law is exact only to
the digits logged, and that rounding identifies nothing.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.arithmetic import apply, finite_or_zero, or_one, product, safe_sqrt
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.inputs import Rows
from .._core.rank import as_floor, reveal
from .._core.reduce import centred, cpu_chunk
from .._core.span import Span, differentiable_span, span_of
from .._regression.result import Fit
from .._regression.solve import Layout
from .._regression.stats import Carriers, compress

_DIRECTIONS_SHOWN = 5
# A term whose share of a combination is smaller than this is left out of the message.
_NEGLIGIBLE = 1e-3
# Noise passes this likelihood ratio, plus 2 per direction, about once in a million fits.
_SIGNIFICANT = 25


class Design(NamedTuple):
    """The regressors about their operating point, which is zero without an intercept.

    Attributes
    ----------
    factor
        Their triangle.
    floor
        How much of each counts as no movement.
    """

    moments: Carriers
    spread: Array
    factor: Array
    floor: Array
    rows: Array


def summarise(
    x: Array, weights: Array | None, intercept: bool, of_size: Array, of_spread: Array
) -> Design:
    """Each column's floor is the larger of the given shares of its size and of its spread."""
    rows = Rows(x, x[:, :0], weights)
    triangle, moments = compress(rows, Layout.of(rows, intercept))
    values = centred(triangle, intercept)
    spread = or_one(moments.scale) * safe_sqrt(jnp.diagonal(moments.cov))
    floor = as_floor(jnp.maximum(of_size * values.scale, of_spread * values.spread))
    return Design(moments, spread, values.factor, floor, triangle.rows_used)


def excited_part(design: Design) -> Span:
    """The span of the movement above the floors. Its `relations` are at rest."""
    columns, scale = len(design.floor), or_one(design.moments.scale)

    def kernel(*args: Any) -> Span:
        factor, floor = broadcast_lanes(jax.tree.map(in_lanes, args))
        return span_of(reveal(factor / floor[None], columns)[0], floor, 1.0)[0]

    span = run_kernel(kernel, design.factor, design.floor, cpu_chunk=cpu_chunk(columns, columns))
    return differentiable_span(span, design.moments.cov, scale)


def without_guesses(fit: Fit, design: Design, span: Span, wanted: Array) -> Fit:
    """Remove what noise put into the coefficients along the directions at rest, if `wanted`.

    There, least squares divides the noise by the rounding of the inputs. What exact
    relations determine stays, and so does a response that stands out from the noise.
    """
    coef, factor, whitener = finite_or_zero((fit.coef, fit.cov_factor, fit._whitener))
    at_rest, scale = span.relations, or_one(design.moments.scale)
    # Each direction less its regression on those that moved, which are thereby refitted.
    pushed = product(
        product(at_rest * scale[None], design.moments.cov) * scale[None], span.whitener
    )
    directions = at_rest - product(pushed, span.whitener.T)
    white = product(product(whitener.T, factor).T, product(whitener.T, product(coef, at_rest.T)))
    guesses = product(white, directions)

    growth = jnp.square(product(design.factor, guesses.T)).sum(0)
    ratio = (design.rows - fit.x_rank).astype(growth.dtype) * jnp.log1p(growth)
    is_noise = ratio < (_SIGNIFICANT + 2 * (len(at_rest) - span.rank)).astype(ratio.dtype)
    removed = product(factor, jnp.where((wanted & is_noise)[:, None], guesses, 0))
    changed = fit.coef - removed, fit.intercept + apply(removed, design.moments.mean)
    return eqx.tree_at(lambda fit: (fit.coef, fit.intercept), fit, changed)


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
