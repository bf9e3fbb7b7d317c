"""The result of a fit."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._core.arithmetic import or_one
from .._core.host import host_rule
from .._core.inputs import as_level, cast, working_dtype
from .._core.rank import Pivoted
from .._core.results import describe, each_member
from .._core.span import Span
from .._distributions.covariance import Covariance
from .._distributions.normal import SingularNormal
from .design import null_rows
from .linear import Linear, rows_for
from .uncertainty import Errors, Sampling


class Fit(Linear):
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
    nll
        The negative log-likelihood on the support, `nobs/2 (rank ln 2πe + ln pdet cov)`.
    spectrum
        Each noise direction's size over its cutoff, largest first. Unless `rank` was
        given, those above 1 are kept.
    status
        Flags of `Status`. Collinear regressors raise none.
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
    nll: Float[Array, "*batch"]
    spectrum: Float[Array, "*batch p"]
    status: Int[Array, "*batch"]
    _logpdet: Array = eqx.field(repr=False)
    _whitener: Array = eqx.field(repr=False)
    _floor: Array = eqx.field(repr=False)
    _sampling: Sampling = eqx.field(repr=False)
    _null_space: Array | tuple[Pivoted, Array] = eqx.field(repr=False)

    @property
    def coef_null_space(self) -> Float[Array, "*batch n n"]:
        """Orthonormal rows that can be added to any row of `coef` without changing the fit.

        The intercept must then be refitted. With fewer rows than regressors they are
        computed on each access.
        """
        if isinstance(self._null_space, tuple):
            return _null_rows(self._null_space)
        return self._null_space

    @property
    def noise(self) -> SingularNormal:
        """The fitted distribution of `e`."""
        span = Span(self.rank, self._logpdet, self._whitener, self.support, self.relations)
        covariance = Covariance(self.cov_factor, span, self._floor)
        return SingularNormal._assemble(0 * self._floor, covariance)

    @property
    @host_rule
    def dof(self) -> Float[Array, "*batch"]:
        """The residual degrees of freedom, `nobs - x_rank`."""
        return _dof(self.nobs, self.x_rank)

    @property
    @host_rule
    def unbiased_cov(self) -> Float[Array, "*batch p p"]:
        """The noise covariance with divisor `dof`."""
        return _unbiased(self.cov, self.nobs, self.dof)

    @host_rule
    def stderr(self) -> Float[Array, "*batch p n"]:
        """Standard errors of `coef`, with divisor `dof`.

        They are zero for a response without noise, and NaN for a coefficient that
        collinear regressors leave undetermined. What `rank` or `resolution` dropped
        still moves the coefficients, so it counts here.
        """
        return _stderr(self, False)

    @host_rule
    def intercept_stderr(self) -> Float[Array, "*batch p"]:
        """Standard errors of `intercept`; zeros if none was fitted."""
        return _stderr(self, True)

    @host_rule
    def conf_int(self, level: float | Array = 0.95) -> Float[Array, "*batch p n 2"]:
        """The lower and upper ends of t intervals for `coef`."""
        return _conf_int(self, as_level(level), False)

    @host_rule
    def intercept_conf_int(self, level: float | Array = 0.95) -> Float[Array, "*batch p 2"]:
        """The lower and upper ends of t intervals for `intercept`."""
        return _conf_int(self, as_level(level), True)

    @host_rule
    def pvalues(self) -> Float[Array, "*batch p n"]:
        """Two-sided t tests that each coefficient is zero; 1 or 0 without noise."""
        return _pvalues(self, False)

    @host_rule
    def intercept_pvalues(self) -> Float[Array, "*batch p"]:
        """Two-sided t tests that each intercept is zero."""
        return _pvalues(self, True)

    @host_rule
    def prediction_interval(self, x: Any, level: float | Array = 0.95) -> Float[Array, "N p 2"]:
        """Intervals that hold each new response at each row of `x` with chance `level`.

        They are NaN at a row that breaks a collinearity of the fitted regressors.
        """
        x = rows_for(self, "x", x, self.coef.shape[-1])
        return _prediction_interval(self, x, as_level(level), working_dtype(self.coef, x))

    def __repr__(self) -> str:
        return describe(self, "rank", "x_rank", "nobs", "nll", "status", "coef", "intercept", "cov")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In a pickle from 0.1 the null space is a field.
        renamed = {"coef_null_space": "_null_space"}
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    def _parameters(self) -> Array:
        return self.rank * self.x_rank + self.rank * (self.rank + 1) // 2

    def _errors(self) -> Errors:
        return Errors(self._sampling, self.coef_null_space, self.nobs, self.dof)


@host_rule
@jax.jit
def _null_rows(compact: tuple[Pivoted, Array]) -> Array:
    return each_member(lambda parts: null_rows(*parts), compact, compact[0].rank.ndim)


@jax.jit
def _dof(nobs: Array, x_rank: Array) -> Array:
    return nobs - x_rank.astype(nobs.dtype)


@jax.jit
def _unbiased(cov: Array, nobs: Array, dof: Array) -> Array:
    return cov * jnp.where(dof > 0, nobs / or_one(dof), jnp.nan)[..., None, None]


def _terms(fit: Fit, constant: bool) -> tuple[Array, Array]:
    """The `(p, terms)` slopes or intercept, and the rows of weights that pick them."""
    eye = jnp.eye(fit.coef.shape[1] + 1, dtype=fit.coef.dtype)
    return (fit.intercept[:, None], eye[-1:]) if constant else (fit.coef, eye[:-1])


def _for_terms(
    statistic: Callable[[Errors, Array, Array], Array], fit: Fit, constant: bool
) -> Array:
    def single(fit: Fit) -> Array:
        result = statistic(fit._errors(), *_terms(fit, constant))
        return result[:, 0] if constant else result

    return each_member(single, fit, fit.rank.ndim)


@functools.partial(jax.jit, static_argnums=1)
def _stderr(fit: Fit, constant: bool) -> Array:
    return _for_terms(lambda errors, _, rows: errors.stderr(rows), fit, constant)


@functools.partial(jax.jit, static_argnums=1)
def _pvalues(fit: Fit, constant: bool) -> Array:
    return _for_terms(Errors.pvalues, fit, constant)


@functools.partial(jax.jit, static_argnums=2)
def _conf_int(fit: Fit, level: Array, constant: bool) -> Array:
    def interval(errors: Errors, values: Array, rows: Array) -> Array:
        return errors.interval(values, errors.stderr(rows), level.astype(values.dtype))

    return _for_terms(interval, fit, constant)


@functools.partial(jax.jit, static_argnums=3)
def _prediction_interval(fit: Fit, x: Array, level: Array, dtype: np.dtype) -> Array:
    fit, x, level = cast((fit, x, level), dtype)
    errors, rows = fit._errors(), jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)
    return errors.interval(fit.predict(x), errors.stderr(rows, new_draw=True).T, level)
