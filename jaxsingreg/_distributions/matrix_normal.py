"""The matrix normal distribution on the support of its two covariances."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._core.arithmetic import finite_or_zero, norm, product
from .._core.host import host_rule
from .._core.inputs import Data, as_array, cast, check_finite, cutoff_for, working_dtype
from .._core.results import check_single, describe, each_member
from .._core.span import excess_off_support
from .covariance import Covariance, analyse_cov
from .normal import as_points, as_shape, hidden_spread, log_normaliser, on_support_or_zero


class SingularMatrixNormal(eqx.Module):
    """An `(m, n)` normal matrix whose `ravel()` has covariance `kron(row_cov, col_cov)`.

    With ranks `r` and `s`, the density on the support has the normalising constant
    `sqrt((2π)^(rs) pdet(row_cov)^s pdet(col_cov)^r)` (Kuntz and Rawlings, Proposition 7,
    whose printed exponents are the sizes, not the ranks). No Kronecker product is formed.

    Parameters
    ----------
    mean
        `(m, n)`, or a scalar.
    row_cov, col_cov
        `(m, m)` and `(n, n)`, symmetric and positive semidefinite.
    """

    mean: Float[Array, "*batch m n"]
    _rows: Covariance
    _columns: Covariance

    def __init__(self, mean: Any, row_cov: Any, col_cov: Any) -> None:
        self.mean, self._rows, self._columns = _parameters(mean, row_cov, col_cov)

    @property
    def rank(self) -> Int[Array, "*batch"]:
        """The dimension of the support: the product of the two ranks."""
        return self._rows.span.rank * self._columns.span.rank

    @host_rule
    def log_prob(self, z: Any) -> Float[Array, "..."]:
        """The log density at each `(..., m, n)` matrix, and `-inf` off the support."""
        check_single(self, self.mean.ndim - 2)
        z = as_points(z, self.mean.shape)
        return _log_prob(self, z, max(cutoff_for(z), cutoff_for(self.mean)), _dtype(self, z))

    @host_rule
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Float[Array, "... m n"]:
        """Draws of shape `(*shape, m, n)`, differentiable in the parameters."""
        check_single(self, self.mean.ndim - 2)
        return _sample(self, key, as_shape(shape), _dtype(self))

    def __repr__(self) -> str:
        return describe(self, "rank", "mean")


def _dtype(normal: SingularMatrixNormal, *others: Data) -> np.dtype:
    return working_dtype(normal.mean, normal._rows.factor, normal._columns.factor, *others)


@host_rule
def _parameters(mean: Any, row_cov: Any, col_cov: Any) -> tuple[Any, Covariance, Covariance]:
    rows, columns = analyse_cov("row_cov", row_cov), analyse_cov("col_cov", col_cov)
    shape = (len(rows.factor), len(columns.factor))
    matrix = as_array("mean", mean)
    if matrix.shape not in ((), shape):
        raise ValueError(f"mean has shape {matrix.shape}, but the covariances need {shape}")
    check_finite("mean", matrix)
    dtype = rows.factor.dtype if isinstance(mean, int | float) else matrix.dtype
    if isinstance(matrix, Array) and matrix.shape == shape:
        return matrix, rows, columns
    return matrix.astype(dtype) + np.zeros(shape, dtype), rows, columns


@functools.partial(jax.jit, static_argnums=(2, 3))
def _log_prob(normal: SingularMatrixNormal, z: Array, cutoff: float, dtype: np.dtype) -> Array:
    normal, z = cast((normal, z), dtype)
    invalid = jnp.isnan(normal._rows.span.logpdet + normal._columns.span.logpdet)
    rows, columns = finite_or_zero((normal._rows, normal._columns))
    # Each of the s independent columns has the row density, scaled by its own variance.
    constant = columns.span.rank.astype(dtype) * log_normaliser(rows.span)
    constant += rows.span.rank.astype(dtype) * columns.span.logpdet

    def one(z: Array) -> Array:
        failed = invalid | ~jnp.isfinite(z - normal.mean).all()
        deviation = finite_or_zero(z - normal.mean)
        white = product(product(rows.span.whitener.T, deviation), columns.span.whitener)
        squares = jnp.square(white).sum()
        mean_square = squares / jnp.maximum(normal.rank, 1).astype(dtype)
        rounding = cutoff * (jnp.abs(z) + jnp.abs(normal.mean))

        def leaves(own: Covariance, other: Covariance, a: Array, rounding: Array) -> Array:
            hidden = hidden_spread(own, mean_square) * norm(other.factor.T)[:, None]
            return (excess_off_support(own.span, a, hidden + rounding) > 0).any()

        off = leaves(columns, rows, deviation, rounding)
        off |= leaves(rows, columns, deviation.T, rounding.T)
        return on_support_or_zero(-(constant + squares) / 2, off, failed)

    return each_member(one, z, z.ndim - 2)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sample(
    normal: SingularMatrixNormal, key: Array, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    mean, left, right = cast((normal.mean, normal._rows.factor, normal._columns.factor), dtype)
    draws = jax.random.normal(key, shape + mean.shape, dtype)
    return each_member(lambda e: mean + product(product(left, e), right.T), draws, len(shape))
