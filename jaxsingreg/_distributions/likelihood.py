"""The rank-constrained likelihood at any parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.arithmetic import apply, finite_or_zero, norm, or_one, product
from .._core.host import host_rule
from .._core.inputs import (
    Rows,
    as_coef,
    as_resolution,
    as_rows,
    as_vector,
    cast,
    cutoff_for,
    working_dtype,
)
from .._core.results import check_single
from .._core.span import excess_off_support
from .covariance import Covariance, analyse_cov, analyse_factor
from .normal import (
    FLOORS_ALLOWED,
    SingularNormal,
    hidden_spread,
    log_normaliser,
    on_support_or_zero,
)


@host_rule
def logpdet(cov: Any, *, rank: int | Array | None = None) -> Float[Array, ""]:
    """The log of the product of the non-zero eigenvalues of a covariance.

    Which are zero is judged on the correlation scale, so units do not decide it. With
    `rank`, only that many of the largest count.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> round(float(jsr.logpdet([[1, 1], [1, 1]])), 4)
    0.6931
    """
    return _as_covariance(cov, rank).span.logpdet


@host_rule
def nll(
    coef: Any,
    cov: Any,
    x: Any,
    y: Any,
    *,
    intercept: Any = None,
    weights: Any = None,
    rank: int | Array | None = None,
    resolution: Any = None,
) -> Float[Array, ""]:
    """The negative log-likelihood of `y = coef @ x + intercept + e`, `e ~ N(0, cov)`.

    For the residuals `R` it is `N/2 (rank ln 2π + ln pdet cov) + tr(cov⁺ R'R) / 2`
    (Kuntz and Rawlings, equation 13b). It is `+inf` if they leave the support of `cov`
    by more than `resolution` and floating-point rounding explain.

    Parameters
    ----------
    coef
        `(p, n)`.
    cov
        `(p, p)`, or a `SingularNormal` such as `Fit.noise`, whose support is sharper.
        Its mean adds to the intercept.
    x, y, weights
        As in `fit`.
    intercept
        `(p,)`.
    rank
        Keep only this many of the largest eigenvalues of `cov`.
    resolution
        The step to which `y` was rounded, a scalar or `(p,)`.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> round(float(jsr.nll([[1.0]], [[1.0]], [1, 1], [2, 0])), 4)
    2.8379
    """
    rows = as_rows(x, y, weights)
    coef = as_coef(coef, rows)
    shape = coef.shape
    if isinstance(intercept, bool | np.bool_):
        raise TypeError("intercept is a (p,) vector here, such as fit.intercept, not a boolean")
    covariance = _as_covariance(cov, rank)
    if len(covariance.factor) != shape[0]:
        raise ValueError(f"cov is for {len(covariance.factor)} responses, but y has {shape[0]}")
    offsets = [] if intercept is None else [as_vector("intercept", intercept, shape[0])]
    if isinstance(cov, SingularNormal):
        offsets.append(as_vector("the mean of cov", cov.mean, shape[0]))
    cutoffs = max(cutoff_for(rows.x), cutoff_for(coef)), cutoff_for(rows.y)
    dtype = working_dtype(rows.x, rows.y, coef, covariance.factor)
    resolution = as_resolution(resolution, shape[0])
    return _nll(coef, offsets, covariance, rows, resolution, cutoffs, dtype)


def _as_covariance(cov: Any, rank: Any) -> Covariance:
    if not isinstance(cov, SingularNormal):
        return analyse_cov("cov", cov, rank)
    check_single(cov, cov.rank.ndim)
    if rank is None:
        return cov._covariance
    return analyse_factor("cov", cov.factor, rank)._replace(floor=cov._covariance.floor)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _nll(
    coef: Array,
    offsets: list[Array],
    covariance: Covariance,
    rows: Rows,
    resolution: Array | None,
    cutoffs: tuple[float, float],
    dtype: np.dtype,
) -> Array:
    coef, offsets, covariance, (x, y, weights), resolution = cast(
        (coef, offsets, covariance, rows, resolution), dtype
    )
    offset = sum(offsets, jnp.zeros_like(y[0]))
    weights = jnp.ones_like(y[:, 0]) if weights is None else weights
    finite = jnp.isfinite(x).all(1) & jnp.isfinite(y).all(1)
    failed = ~((finite | (weights == 0)) & jnp.isfinite(weights) & (weights >= 0)).all()
    failed |= ~(jnp.isfinite(coef).all() & jnp.isfinite(offset + covariance.span.logpdet).all())
    coef, offset, covariance, x, y, weights = finite_or_zero(
        (coef, offset, covariance, x, y, jnp.where(finite, weights, 0))
    )

    span, nobs = covariance.span, weights.sum()
    residuals = y - product(x, coef.T) - offset[None]
    white = product(residuals, span.whitener)
    squares = (weights[:, None] * white * white).sum()
    value = (nobs * log_normaliser(span) + squares) / 2

    # Rounding of y is bounded row by row; that of the estimates only over all rows, so it
    # is judged as `fit` judges it.
    root_share = jnp.sqrt(weights / or_one(nobs))[:, None]
    terms = cutoffs[0] * apply(jnp.abs(coef), norm(root_share * x))
    terms += cutoffs[1] * (norm(root_share * y) + jnp.abs(offset))
    mean_square = squares / or_one(nobs * span.rank.astype(dtype))
    slack = hidden_spread(covariance, mean_square) + FLOORS_ALLOWED * terms[None]
    steps = jnp.zeros_like(slack) if resolution is None else resolution[None]
    excess = norm(root_share * excess_off_support(span, residuals, steps))
    off = (excess > product(slack, jnp.abs(span.relations.T))[0]).any()
    return -on_support_or_zero(-value, off, failed)
