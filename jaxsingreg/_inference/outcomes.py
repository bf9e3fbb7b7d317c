"""The results of tests."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc
from jaxtyping import Float, Int

from .._core.host import holds_jax, is_traced
from .._core.results import describe, raise_on_flags
from .._regression.status import ADVICE, Status


class FTest(eqx.Module):
    """A multivariate statistic, the F it is turned into, and the chance of a larger one."""

    statistic: Float[Array, "*batch"]
    f: Float[Array, "*batch"]
    df1: Float[Array, "*batch"]
    df2: Float[Array, "*batch"]
    pvalue: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "statistic", "f", "df1", "df2", "pvalue")


class LikelihoodRatio(eqx.Module):
    """Twice a log-likelihood ratio, and its large-sample chi-squared test."""

    statistic: Float[Array, "*batch"]
    df: Int[Array, "*batch"]
    pvalue: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "statistic", "df", "pvalue")


def likelihood_ratio(statistic: Array, df: Array) -> LikelihoodRatio:
    testable = (df > 0) & (statistic > 0)
    half_df = jnp.where(testable, df.astype(statistic.dtype) / 2, 1)
    tail = gammaincc(half_df, jnp.where(testable, statistic / 2, 1))
    return LikelihoodRatio(statistic, df, jnp.where(testable, tail, 1))


def refuse_on_host(status: Any, flags: Status, *given: Any) -> None:
    """Raise for a mistake in host arguments. In JAX arrays it stays a flag."""
    if not is_traced(status) and not holds_jax(given):
        raise_on_flags(np.asarray(status) & flags, ADVICE)
