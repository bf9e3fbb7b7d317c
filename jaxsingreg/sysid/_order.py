"""Choose the number of lags from one factorisation."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import indices
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.host import host_rule
from .._core.inputs import Rows, as_flag, as_rows, cast, working_dtype
from .._core.reduce import Triangle, cpu_chunk, reduce_rows
from .._core.results import describe
from .._regression.assemble import assemble
from .._regression.moments import row_moments
from .._regression.result import Fit
from .._regression.solve import Estimate, Layout, Options, as_options, solve
from .._regression.status import Status
from ._records import as_order, lagged_rows

_CRITERIA = ("aic", "bic", "hqic")


class LagSelection(eqx.Module):
    """The order chosen, and entry `j` of every other field for `j` lags.

    Attributes
    ----------
    lags
        Among the `eligible` orders of lowest noise rank, that of lowest criterion. It is
        -1 if none is eligible.
    rank, x_rank, nll, status
        As in `Fit`, all on the samples that `max_lags` leaves.
    criterion
        `2 nll` plus a penalty on `rank x_rank + rank (rank + 1) / 2` parameters.
        Comparable only at equal rank.
    """

    lags: Int[Array, "*batch"]
    rank: Int[Array, "*batch orders"]
    criterion: Float[Array, "*batch orders"]
    nll: Float[Array, "*batch orders"]
    x_rank: Int[Array, "*batch orders"]
    status: Int[Array, "*batch orders"]

    @property
    def eligible(self) -> Bool[Array, "*batch orders"]:
        """Whether the data are finite, and too few samples did not cap the rank."""
        return _eligible(self.status)

    def __repr__(self) -> str:
        return describe(self, "lags", "rank", "criterion", "eligible")


def _eligible(status: Array) -> Array:
    return status & int(Status.TOO_FEW_SAMPLES | Status.NONFINITE) == 0


@host_rule
def select_lags(
    outputs: Any,
    inputs: Any = None,
    *,
    max_lags: int,
    criterion: str = "bic",
    feedthrough: bool = True,
    intercept: bool = False,
    weights: Any = None,
    rank: int | Array | None = None,
    resolution: Any = None,
    rtol: float | Array | None = None,
) -> LagSelection:
    """Choose `lags` for `fit_arx`, from 0 to `max_lags`.

    Likelihoods of different rank cannot be compared. So an order that reveals an exact
    relation wins first, unless only too few samples caused it, and the criterion decides
    among orders of equal rank.

    Parameters
    ----------
    outputs, inputs, feedthrough, intercept, weights, rank, resolution, rtol
        As for `fit_arx`.
    max_lags
        The highest order. Every order is fitted to the samples that this one leaves.
    criterion
        `"aic"`, `"bic"` or `"hqic"`.
    """
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion is {criterion!r}, but must be one of {', '.join(_CRITERIA)}")
    most = as_order("max_lags", max_lags)
    direct, constant = as_flag("feedthrough", feedthrough), as_flag("intercept", intercept)
    lagged = lagged_rows(outputs, inputs, weights, "max_lags", most, direct, constant)
    rows = as_rows(lagged.x, lagged.y, lagged.weights)
    p = rows.y.shape[1]
    options = as_options(rank, resolution, lagged.rtol if rtol is None else rtol, p)
    layout = Layout.of(rows, constant)
    dtype = working_dtype(rows.x, rows.y)
    return _select(
        rows, options, layout, most, p + lagged.inputs, _CRITERIA.index(criterion), dtype
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 6))
def _select(
    rows: Rows,
    options: Options,
    layout: Layout,
    most: int,
    signals: int,
    criterion: int | Array,
    dtype: np.dtype,
) -> LagSelection:
    (x, y, weights), options = cast((rows, options), dtype)
    columns = layout.intercept + x.shape[1] + y.shape[1]

    def reduce(x: Array, y: Array, weights: Array | None) -> Triangle:
        return reduce_rows([x, y], weights, layout.intercept)

    def solve_each(*args: Any) -> Estimate:
        triangle, options = broadcast_lanes(jax.tree.map(in_lanes, args))
        return solve(triangle, options, layout)

    whole = run_kernel(reduce, x, y, weights, cpu_chunk=cpu_chunk(len(x), columns))

    def fit_order(lags: Array) -> Fit:
        # Zeroing a column of the triangle zeroes it in the data.
        column = indices(columns, 1) - int(layout.intercept)
        kept = (column < lags * signals) | (column >= most * signals)
        own = kept[int(layout.intercept) :]
        part = whole._replace(
            factor=jnp.where(kept[None], whole.factor, 0), shift=jnp.where(own, whole.shift, 0)
        )
        estimate = run_kernel(solve_each, part, options, cpu_chunk=cpu_chunk(columns, columns))
        used = jnp.where(own[None, : x.shape[1]], x, 0)
        moments = row_moments(used, y, weights, estimate.mean, estimate.scale, layout.intercept)
        return assemble(estimate, *moments, options, layout)

    fits = jax.vmap(fit_order)(indices(most + 1, 1))
    parameters = fits.rank * fits.x_rank + fits.rank * (fits.rank + 1) // 2
    log = jnp.log(fits.nobs[0])
    penalty = jnp.stack([jnp.full_like(log, 2), log, 2 * jnp.log(log)])[criterion]
    value = 2 * fits.nll + penalty * parameters.astype(dtype)
    eligible = _eligible(fits.status)
    lowest = jnp.where(eligible, fits.rank, y.shape[1]).min()
    best = jnp.argmin(jnp.where(eligible & (fits.rank == lowest), value, jnp.inf))
    lags = jnp.where(eligible.any(), best.astype(jnp.int32), -1)
    return LagSelection(lags, fits.rank, value, fits.nll, fits.x_rank, fits.status)
