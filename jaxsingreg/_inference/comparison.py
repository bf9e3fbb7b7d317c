"""Compare the likelihoods of two fits, where that means something."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._core.arithmetic import norm, or_one, product
from .._core.host import host_rule, is_traced
from .._core.inputs import blank_where, cast, working_dtype
from .._core.rank import default_cutoff
from .._core.results import check_single, describe, status_of
from .._regression.result import Fit
from .._regression.status import Checked, Status
from .outcomes import LikelihoodRatio, likelihood_ratio
from .restricted import RestrictedFit

# Sizes this close are one response, even if one fit saw it in float32.
_SAME_RESPONSE = 1e-5


class Comparison(Checked):
    """Two fits of the same responses, side by side.

    Attributes
    ----------
    aic, bic
        The first fit's criterion less the second's: negative favours the first.
    lr_test
        The test of the fit with fewer parameters against the other. It holds if one
        model contains the other, and is NaN if they have equally many.
    status
        Flags of `Status`, with those of both fits.
    """

    aic: Float[Array, "*batch"]
    bic: Float[Array, "*batch"]
    lr_test: LikelihoodRatio
    status: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "aic", "bic", "status", "lr_test")


@host_rule
def compare(first: Fit | RestrictedFit, second: Fit | RestrictedFit) -> Comparison:
    """Compare two fits of the same responses by AIC, BIC and their likelihood ratio.

    Densities on different supports have no ratio. Fits that differ in noise rank, support,
    rows or responses therefore raise `ValueError`, or when traced give NaN and
    `Status.INCOMPARABLE`.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> shares = [[0.2, 0.8], [0.4, 0.6], [0.3, 0.7], [0.6, 0.4], [0.5, 0.5]]
    >>> trend = jsr.fit([1, 2, 3, 4, 5], shares, intercept=True)
    >>> level = jsr.fit([1, 1, 1, 1, 1], shares)
    >>> print(jsr.compare(trend, level).aic.round(3))
    -3.108
    """
    for fit in (first, second):
        if not isinstance(fit, Fit | RestrictedFit):
            raise TypeError(f"compare takes the results of fits, not {type(fit).__name__}")
        check_single(fit, fit.rank.ndim)
    if len(first.cov) != len(second.cov):
        raise ValueError(f"the fits have {len(first.cov)} and {len(second.cov)} responses")
    result = _compare(*cast((first, second), working_dtype(first.cov, second.cov)))
    if not is_traced(result.status) and int(result.status) & Status.INCOMPARABLE:
        raise ValueError(
            f"these likelihoods cannot be compared: the fits have noise ranks {first.rank} and "
            f"{second.rank} and {first.nobs:g} and {second.nobs:g} rows. Rank, support, rows "
            "and responses must agree; a fit with more exact relations is better outright."
        )
    return result


@jax.jit
def _compare(first: Fit | RestrictedFit, second: Fit | RestrictedFit) -> Comparison:
    a, b = (fit.unrestricted if isinstance(fit, RestrictedFit) else fit for fit in (first, second))
    slack = a._sampling.unit + b._sampling.unit
    kept = [
        norm(product(one.relations, other.cov_factor).T)
        <= product(jnp.abs(one.relations), slack[:, None])[:, 0]
        for one, other in ((a, b), (b, a))
    ]
    same_rows = jnp.abs(a.nobs - b.nobs) <= default_cutoff(a.nobs.dtype) * a.nobs
    sizes = a._sampling.y_size, b._sampling.y_size
    same_rows &= jnp.isclose(*sizes, rtol=_SAME_RESPONSE, atol=0).all()
    comparable = (a.rank == b.rank) & same_rows & (kept[0].all() | kept[1].all())
    failed = jnp.isnan(first.nll + second.nll)

    extra = second._parameters() - first._parameters()
    statistic = 2 * (first.nll - second.nll) * jnp.sign(extra).astype(first.nll.dtype)
    slopes = jnp.maximum(first._parameters(), second._parameters()) - a.rank * (a.rank + 1) // 2
    dof = a.nobs - slopes.astype(a.nobs.dtype) / or_one(a.rank).astype(a.nobs.dtype)
    lr_test = likelihood_ratio(statistic, jnp.abs(extra), a.rank, a.nobs, dof)
    lr_test = blank_where(extra == 0, lr_test)
    status = first.status | second.status | status_of({Status.INCOMPARABLE: ~comparable & ~failed})
    result = Comparison(
        aic=first.aic - second.aic, bic=first.bic - second.bic, lr_test=lr_test, status=status
    )
    return blank_where(~comparable | failed, result)
