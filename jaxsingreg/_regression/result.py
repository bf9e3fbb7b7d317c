"""The result of a fit."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import product
from .._core.host import host_rule
from .._core.inputs import Data, as_columns, cast, check_finite, working_dtype
from .._core.results import check_single, describe, raise_on_flags
from .._core.span import Span
from .._distributions.covariance import Covariance
from .._distributions.normal import SingularNormal
from .status import ADVICE


class Fit(eqx.Module):
    """The maximum-likelihood estimate of `y = coef @ x + intercept + e`.

    Shapes do not depend on the ranks: a basis is padded with zeros, used vectors first.
    Under `jax.vmap` every field gains the batch axes in front.

    Attributes
    ----------
    coef, intercept
        The minimum-norm coefficients; the constant, or zeros if none was fitted.
    cov, cov_factor
        The noise covariance, with divisor `nobs`, and `F` with `cov = F F'`.
    rank, x_rank, nobs
        The rank of `cov`; that of the design, intercept included; the total weight.
    support, relations
        Orthonormal columns spanning the range of `cov`; orthonormal rows `w` with
        `w @ cov = 0`.
    coef_null_space
        Orthonormal rows that can be added to any row of `coef` without changing the
        fit, once the intercept is refitted.
    nll
        The negative log-likelihood on the support, `nobs/2 (rank ln 2πe + ln pdet cov)`.
    spectrum
        Each noise direction's size over its cutoff, largest first. Unless `rank` was
        given, those above 1 are kept.
    status
        Flags of `Status`.
    """

    coef: Float[Array, "*batch p n"]
    intercept: Float[Array, "*batch p"]
    cov: Float[Array, "*batch p p"]
    cov_factor: Float[Array, "*batch p p"]
    rank: Int[Array, "*batch"]
    x_rank: Int[Array, "*batch"]
    nobs: Float[Array, "*batch"]
    support: Float[Array, "*batch p p"]
    relations: Float[Array, "*batch p p"]
    coef_null_space: Float[Array, "*batch n n"]
    nll: Float[Array, "*batch"]
    spectrum: Float[Array, "*batch p"]
    status: Int[Array, "*batch"]
    _logpdet: Array = eqx.field(repr=False)
    _whitener: Array = eqx.field(repr=False)
    _floor: Array = eqx.field(repr=False)

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether no flag is raised. Collinear regressors raise none."""
        return self.status == 0

    @property
    def noise(self) -> SingularNormal:
        """The fitted distribution of `e`."""
        span = Span(self.rank, self._logpdet, self._whitener, self.support, self.relations)
        covariance = Covariance(self.cov_factor, span, self._floor)
        return SingularNormal._assemble(0 * self._floor, covariance)

    @host_rule
    def predict(self, x: Any) -> Float[Array, "N p"]:
        """The mean of `y` for each row of `x`."""
        x = self._rows("x", x, self.coef.shape[-1])
        return _predict(self.coef, self.intercept, x, working_dtype(self.coef, x))

    @host_rule
    def residuals(self, x: Any, y: Any) -> Float[Array, "N p"]:
        """`y - predict(x)`."""
        predicted, y = self.predict(x), self._rows("y", y, self.coef.shape[-2])
        if len(y) != len(predicted):
            raise ValueError(f"x has {len(predicted)} rows but y has {len(y)}")
        predicted, y = cast((predicted, y), working_dtype(predicted, y))
        return y - predicted

    def check(self) -> "Fit":
        """Raise `ValueError` with cause, remedy and batch members if a flag is raised.

        Call it outside `jax.jit`. Returns the fit itself.
        """
        raise_on_flags(self.status, ADVICE)
        return self

    def __repr__(self) -> str:
        return describe(self, "rank", "x_rank", "nobs", "nll", "status", "coef", "intercept", "cov")

    def _rows(self, name: str, value: Any, columns: int) -> Data:
        check_single(self, self.coef.ndim - 2)
        rows = as_columns(name, value)
        if rows.shape[1] != columns:
            raise ValueError(
                f"{name} has shape {np.shape(value)}, but this fit needs (N, {columns}); "
                "a 1-D array is one column"
            )
        check_finite(name, rows)
        return rows


@functools.partial(jax.jit, static_argnums=3)
def _predict(coef: Array, intercept: Array, x: Array, dtype: np.dtype) -> Array:
    coef, intercept, x = cast((coef, intercept, x), dtype)
    return product(x, coef.T) + intercept[None]
