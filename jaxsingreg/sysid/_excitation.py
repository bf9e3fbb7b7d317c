"""Find the combinations of regressors that an experiment left (almost) at rest.

`fit` takes its regressors as exact. But a recorded sine or control law is exact only to
the digits logged, and that rounding identifies nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import apply, finite_or_zero, or_one, product, safe_sqrt
from .._core.batching import broadcast_lanes, in_any_member, run_kernel
from .._core.factor import identity, in_lanes, solve_upper
from .._core.inputs import Rows
from .._core.rank import as_floor, reveal
from .._core.reduce import centred, cpu_chunk
from .._core.span import Span, differentiable_span, span_of
from .._core.tangents import carried_by
from .._regression.moments import row_moments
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

    data: Rows
    intercept: bool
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
    return Design(rows, intercept, moments, spread, values.factor, floor, triangle.rows_used)


def allow_for_rest(fit: Fit, design: Design, wanted: Array) -> tuple[Fit, Array]:
    """The fit, without its guesses if `wanted`, and orthonormal rows for what was at rest."""
    columns, intercept = len(design.floor), design.intercept
    chunk = cpu_chunk(columns, columns)

    def clearly_moved(*args: Any) -> Array:
        factor, floor = broadcast_lanes(jax.tree.map(in_lanes, args))
        inverse = solve_upper(factor / floor[None], identity(factor, columns))
        return jnp.square(inverse).sum(0).sum(0) < 1

    def moving_part(*args: Any) -> Span:
        factor, floor = broadcast_lanes(jax.tree.map(in_lanes, args))
        return span_of(reveal(factor / floor[None], columns)[0], floor, 1.0)

    def careful() -> tuple[Array, Array, Array]:
        # A carrier of its own keeps this branch's derivative from costing the other anything.
        x, y, weights = jax.tree.map(jnp.asarray, design.data)
        moments = lax.stop_gradient(design.moments)
        carrier = row_moments(x, y, weights, moments.mean, moments.scale, intercept)[0]
        mean, cov = carrier.mean * or_one(moments.scale), carrier.cov
        mean, cov = carried_by((moments.mean, moments.cov), (mean, cov))
        span = run_kernel(moving_part, design.factor, design.floor, cpu_chunk=chunk)
        span = differentiable_span(span, cov, or_one(moments.scale))
        more = span.rank < fit.x_rank - int(intercept)
        guesses = jnp.where(wanted & more, _guesses(fit, design, span, cov), 0)
        at_rest = jnp.where(more, span.relations, fit.coef_null_space)
        return fit.coef - guesses, fit.intercept + apply(guesses, mean), at_rest

    # No direction is shorter than the reciprocal of the inverse's Frobenius norm.
    doubtful = ~run_kernel(clearly_moved, design.factor, design.floor, cpu_chunk=chunk)
    coef, constant, at_rest = lax.cond(
        in_any_member(doubtful), careful, lambda: (fit.coef, fit.intercept, fit.coef_null_space)
    )
    return dataclasses.replace(fit, coef=coef, intercept=constant), at_rest


def _guesses(fit: Fit, design: Design, span: Span, cov: Array) -> Array:
    """What noise put into the coefficients along the directions outside `span`.

    There, least squares divides the noise by the rounding of the inputs. What exact
    relations determine stays, and so does a response that stands out from the noise.
    """
    coef, factor, whitener = finite_or_zero((fit.coef, fit.cov_factor, fit._whitener))
    at_rest, scale = span.relations, or_one(design.moments.scale)
    # Each direction less its regression on those that moved, which are thereby refitted.
    pushed = product(product(at_rest * scale[None], cov) * scale[None], span.whitener)
    directions = at_rest - product(pushed, span.whitener.T)
    white = product(product(whitener.T, factor).T, product(whitener.T, product(coef, at_rest.T)))
    guesses = product(white, directions)

    growth = jnp.square(product(design.factor, guesses.T)).sum(0)
    ratio = (design.rows - fit.x_rank).astype(growth.dtype) * jnp.log1p(growth)
    is_noise = ratio < (_SIGNIFICANT + 2 * (len(at_rest) - span.rank)).astype(ratio.dtype)
    return product(factor, jnp.where(is_noise[:, None], guesses, 0))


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
