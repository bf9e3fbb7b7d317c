"""The rank-constrained likelihood at any parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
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
    out_of_range,
    working_dtype,
)
from .._core.results import check_single
from .._core.span import excess_off_support
from .covariance import Covariance, analyse_cov, analyse_factor
from .distances import FLOORS_ALLOWED, distances, unless_plain
from .normal import SingularNormal, hidden_spread, log_normaliser, on_support_or_zero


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
    coef = as_coef(coef, rows.y.shape[1], rows.x.shape[1])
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
    invalid = ~(jnp.isfinite(weights) & (weights >= 0)).all()
    invalid |= ~(jnp.isfinite(coef).all() & jnp.isfinite(offset + covariance.span.logpdet).all())
    invalid |= out_of_range(resolution, jnp.inf)
    coef, offset, covariance, weights = finite_or_zero((coef, offset, covariance, weights))

    span, nobs = covariance.span, weights.sum()
    squares, outside = distances(covariance, _residuals, [x, y], (coef, offset))
    # A row that is not finite is ignored at weight zero, and has no derivative in its weight.
    weights = jnp.where(jnp.isnan(outside), lax.stop_gradient(weights), weights)
    total = (weights * jnp.where(weights == 0, finite_or_zero(squares), squares)).sum()
    value = (weights.sum() * log_normaliser(span) + total) / 2

    def judge(model: Any, covariance: Covariance, x: Array, y: Array, *rest: Any) -> Any:
        # Rounding of y is bounded row by row; that of the estimates only over all rows, so
        # it is judged as `fit` judges it.
        (coef, offset), (share, mean_square, resolution) = model, rest
        failed = ~((jnp.isfinite(x).all(1) & jnp.isfinite(y).all(1)) | (share == 0)).all()
        x, y = finite_or_zero((x, y))
        root_share, span = jnp.sqrt(share)[:, None], covariance.span
        terms = cutoffs[0] * apply(jnp.abs(coef), norm(root_share * x))
        terms += cutoffs[1] * (norm(root_share * y) + jnp.abs(offset))
        slack = hidden_spread(covariance, mean_square) + FLOORS_ALLOWED * terms[None]
        steps = jnp.zeros_like(slack) if resolution is None else resolution[None]
        excess = norm(root_share * excess_off_support(span, _residuals([x, y], model), steps))
        return (excess > product(slack, jnp.abs(span.relations.T))[0]).any(), failed

    share, mean_square = weights / or_one(nobs), total / or_one(nobs * span.rank.astype(dtype))
    is_plain = jnp.where(share > 0, share * outside, 0).sum() <= jnp.maximum(mean_square, 1)
    off, failed = unless_plain(
        is_plain, judge, (coef, offset), covariance, x, y, share, mean_square, resolution
    )
    return -on_support_or_zero(-value, off, failed | invalid)


def _residuals(rows: list[Array], model: tuple[Array, Array]) -> Array:
    return rows[1] - product(rows[0], model[0].T) - model[1][None]
