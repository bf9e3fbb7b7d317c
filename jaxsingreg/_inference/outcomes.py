"""The results of tests."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc
from jaxtyping import Float, Int

from .._core.arithmetic import or_one
from .._core.host import holds_jax, is_traced
from .._core.results import describe, raise_on_flags
from .._regression.status import ADVICE, Status


class FTest(eqx.Module):
    """One test of a linear hypothesis.

    Attributes
    ----------
    statistic
        The multivariate statistic.
    f, df1, df2
        The F that it is turned into, and its degrees of freedom.
    pvalue
        The chance of a larger F under the hypothesis.
    """

    statistic: Float[Array, "*batch"]
    f: Float[Array, "*batch"]
    df1: Float[Array, "*batch"]
    df2: Float[Array, "*batch"]
    pvalue: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "statistic", "f", "df1", "df2", "pvalue")


class LikelihoodRatio(eqx.Module):
    """Twice a log-likelihood ratio, and its large-sample chi-squared test.

    Attributes
    ----------
    pvalue
        The large-sample p-value. With few rows it is too small.
    corrected_pvalue
        The same after Bartlett's factor, `(dof - (rank + 1 - df / rank) / 2) / nobs`.
    """

    statistic: Float[Array, "*batch"]
    df: Int[Array, "*batch"]
    pvalue: Float[Array, "*batch"]
    corrected_pvalue: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "statistic", "df", "pvalue", "corrected_pvalue")


def likelihood_ratio(
    statistic: Array, df: Array, rank: Array, nobs: Array, dof: Array
) -> LikelihoodRatio:
    """The test, where `dof` is that of the larger model. An infinite statistic rejects."""
    count, rank = df.astype(nobs.dtype), rank.astype(nobs.dtype)
    bartlett = (dof - (rank + 1 - count / or_one(rank)) / 2) / or_one(nobs)
    both = jnp.stack([statistic, statistic * bartlett])
    testable = (df > 0) & (both > 0) & jnp.isfinite(statistic)
    tails = gammaincc(or_one(count) / 2, jnp.where(testable, both / 2, 1))
    tails = jnp.where(statistic == jnp.inf, 0, jnp.where(testable, tails, 1))
    is_known = jnp.stack([dof > 0, (dof > 0) & (bartlett > 0)])
    return LikelihoodRatio(statistic, df, *jnp.where(is_known, tails, jnp.nan))


def refuse_on_host(status: Any, flags: Status, *given: Any) -> None:
    """Raise for a mistake in host arguments. In JAX arrays it stays a flag."""
    if not is_traced(status) and not holds_jax(given):
        raise_on_flags(np.asarray(status) & flags, ADVICE)
