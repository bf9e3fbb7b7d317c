"""What every fitted linear model can do."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.arithmetic import product
from .._core.host import host_rule
from .._core.inputs import Data, as_columns, cast, check_finite, working_dtype
from .._core.results import check_single
from .status import Checked


class Linear(Checked):
    """A result with coefficients and a likelihood."""

    coef: eqx.AbstractVar[Array]
    intercept: eqx.AbstractVar[Array]
    nll: eqx.AbstractVar[Array]
    nobs: eqx.AbstractVar[Array]

    @host_rule
    def predict(self, x: Any) -> Float[Array, "N p"]:
        """The mean of `y` for each row of `x`."""
        x = rows_for(self, "x", x, self.coef.shape[-1])
        return _predict(self.coef, self.intercept, x, working_dtype(self.coef, x))

    @host_rule
    def residuals(self, x: Any, y: Any) -> Float[Array, "N p"]:
        """`y - predict(x)`."""
        predicted, y = self.predict(x), rows_for(self, "y", y, self.coef.shape[-2])
        if len(y) != len(predicted):
            raise ValueError(f"x has {len(predicted)} rows but y has {len(y)}")
        predicted, y = cast((predicted, y), working_dtype(predicted, y))
        return y - predicted

    @property
    @host_rule
    def aic(self) -> Float[Array, "*batch"]:
        """Akaike's criterion, with `rank * x_rank + rank (rank + 1) / 2` parameters.

        Each binding restriction takes one away. It is comparable only at equal rank,
        which `jaxsingreg.compare` checks.
        """
        return _criteria(self)[0]

    @property
    @host_rule
    def bic(self) -> Float[Array, "*batch"]:
        """Schwarz's criterion, with the parameters of `aic`."""
        return _criteria(self)[1]

    @abc.abstractmethod
    def _parameters(self) -> Array: ...


def rows_for(result: Linear, name: str, value: Any, columns: int) -> Data:
    check_single(result, result.coef.ndim - 2)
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


@jax.jit
def _criteria(result: Linear) -> tuple[Array, Array]:
    """AIC and BIC."""
    nll, nobs = result.nll, result.nobs
    parameters = result._parameters().astype(nll.dtype)
    return 2 * nll + 2 * parameters, 2 * nll + jnp.log(nobs) * parameters
