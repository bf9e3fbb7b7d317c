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
from .._core.host import host_rule
from .._core.inputs import Rows, as_flag, as_rows, cast, working_dtype
from .._core.results import describe
from .._regression.result import Fit
from .._regression.solve import Layout, Options, as_options
from .._regression.stats import compress, fit_compressed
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
    rows, options = cast((rows, options), dtype)
    whole, moments = compress(rows, layout)
    constant = int(layout.intercept)

    def fit_order(lags: Array) -> Fit:
        # Zeroing a column of the triangle zeroes it in the data.
        column = indices(len(whole.factor), 1) - constant
        kept = (column < lags * signals) | (column >= most * signals)
        own = kept[constant:]
        triangle = whole._replace(
            factor=jnp.where(kept[None], whole.factor, 0), shift=jnp.where(own, whole.shift, 0)
        )
        carriers = moments._replace(
            mean=jnp.where(own, moments.mean, 0),
            cov=jnp.where(own[:, None] & own[None], moments.cov, 0),
        )
        return fit_compressed(triangle, carriers, options, layout)

    fits = jax.vmap(fit_order)(indices(most + 1, 1))
    log = jnp.log(fits.nobs[0])
    penalty = jnp.stack([jnp.full_like(log, 2), log, 2 * jnp.log(log)])[criterion]
    value = 2 * fits.nll + penalty * fits._parameters().astype(dtype)
    eligible = _eligible(fits.status)
    lowest = jnp.where(eligible, fits.rank, rows.y.shape[1]).min()
    best = jnp.argmin(jnp.where(eligible & (fits.rank == lowest), value, jnp.inf))
    lags = jnp.where(eligible.any(), best.astype(jnp.int32), -1)
    return LagSelection(lags, fits.rank, value, fits.nll, fits.x_rank, fits.status)
