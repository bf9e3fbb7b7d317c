"""The general linear hypothesis, tested on the support of the noise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._core.arithmetic import finite_or_zero, keep_leading, norm, or_one, product
from .._core.host import host_rule
from .._core.inputs import (
    Data,
    as_array,
    as_weight_rows,
    blank_where,
    cast,
    check_finite,
    cutoff_for,
    working_dtype,
)
from .._core.results import check_single, describe, status_of
from .._distributions.tails import f_tail
from .._regression.result import Fit
from .._regression.status import Checked, Status
from .conditions import rounding_in, sort_conditions
from .outcomes import FTest, refuse_on_host


class Hypothesis(Checked):
    """The four classical tests of a linear hypothesis.

    Attributes
    ----------
    wilks, pillai, hotelling, roy
        For the eigenvalues `λ` of `E⁻¹H`: the product of `1 / (1 + λ)`, the sum of
        `λ / (1 + λ)`, the sum of `λ`, and the largest. Roy's p-value is a lower bound
        unless `rank` or `df` is 1.
    rank, df
        The rank of the noise in the tested responses; that of `L`.
    status
        Flags of `Status`. With `CONTRADICTORY` every p-value is 0.
    """

    wilks: FTest
    pillai: FTest
    hotelling: FTest
    roy: FTest
    rank: Int[Array, "*batch"]
    df: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "rank", "df", "status", "wilks", "pillai", "hotelling", "roy")


@host_rule
def linear_hypothesis(fit: Fit, L: Any, M: Any = None, C: Any = None) -> Hypothesis:
    """Test `M @ coef @ L.T = C`, with the degrees of freedom of the noise rank.

    On exactly singular data the result is that of the usual tests with the redundant
    equations dropped. Rows of `L` or `M` that repeat others cost nothing. A hypothesis
    that breaks an exact relation by more than rounding explains is rejected outright.

    Parameters
    ----------
    fit
        One `Fit`. Map the call over a batch with `jax.vmap`.
    L
        `(q, n)` weights on the regressors, or `(q, n + 1)` with the last on the
        intercept. A 1-D array is one row.
    M
        `(m, p)` weights on the responses. By default all responses are tested.
    C
        `(m, q)`, or a scalar, or 1-D if `m` or `q` is 1. By default zero.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> shares = [[0.2, 0.8], [0.4, 0.6], [0.3, 0.7], [0.6, 0.4], [0.5, 0.5]]
    >>> test = jsr.linear_hypothesis(jsr.fit([1, 2, 3, 4, 5], shares, intercept=True), [1])
    >>> print(test.wilks.df1, test.wilks.df2, test.wilks.pvalue.round(4))
    1.0 3.0 0.1041
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be the result of jaxsingreg.fit, not {type(fit).__name__}")
    check_single(fit, fit.rank.ndim)
    responses, regressors = fit.coef.shape
    widths = {regressors: "n"} | ({regressors + 1: "n + 1"} if fit._sampling.intercept else {})
    L = as_weight_rows("L", L, widths)
    M = None if M is None else as_weight_rows("M", M, {responses: "p"})
    C = _as_values(C, (responses if M is None else len(M), len(L)), fit.coef.dtype)
    cutoffs = tuple(map(cutoff_for, (fit.coef, L, L if M is None else M, C)))
    result = _test(fit, L, M, C, cutoffs, working_dtype(fit.coef))
    refuse_on_host(result.status, Status.NOT_ESTIMABLE, L)
    return result


def _as_values(value: Any, shape: tuple[int, int], dtype: np.dtype) -> Data:
    values = np.zeros((), dtype) if value is None else as_array("C", value)
    if 1 in shape and values.shape == (max(shape),):
        values = values.reshape(shape)
    if values.shape not in ((), shape):
        raise ValueError(f"C has shape {values.shape}, but M @ coef @ L.T has shape {shape}")
    check_finite("C", values)
    return values


@functools.partial(jax.jit, static_argnums=(4, 5))
def _test(
    fit: Fit, L: Array, M: Array | None, C: Array, cutoffs: tuple[float, ...], dtype: np.dtype
) -> Hypothesis:
    fit, L, M, C = cast((fit, L, M, C), dtype)
    failed = ~jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves((fit.nll, L, M, C))]).all()
    fit, L, M, C = finite_or_zero((fit, L, M, C))
    L = jnp.pad(L, ((0, 0), (0, fit.coef.shape[1] + 1 - L.shape[1])))
    given = zip((L, L if M is None else M, C), cutoffs[1:], strict=True)
    roundings = [rounding_in(weights, cutoff, cutoffs[0]) for weights, cutoff in given]
    white, rank, df, agrees = _whitened_gap(fit, L, M, jnp.atleast_2d(C), roundings)

    # Relations that come from too few rows are not known to hold.
    too_few = (fit.status & jnp.int32(Status.TOO_FEW_SAMPLES) > 0) & (rank == fit.rank)
    too_few = (too_few & (rank < len(white))) | (fit.dof < jnp.maximum(rank, 1).astype(dtype))
    estimable = fit._sampling.estimable(L, fit.coef_null_space).all()
    unusable = failed | too_few | ~estimable
    flags = {
        Status.NONFINITE: failed,
        Status.TOO_FEW_SAMPLES: too_few & ~failed,
        Status.NEAR_CUTOFF: (df < len(L)) & fit._sampling.blurs_intercept(roundings[0]),
        Status.NOT_ESTIMABLE: ~estimable & ~failed,
        Status.CONTRADICTORY: ~agrees & ~unusable,
    }
    status = status_of(flags) | (fit.status & jnp.int32(Status.NEAR_CUTOFF))
    roots = _roots(finite_or_zero(white), jnp.minimum(rank, df))
    tests = _four_tests(roots, rank.astype(dtype), df.astype(dtype), fit.dof, agrees)
    return blank_where(unusable, Hypothesis(**tests, rank=rank, df=df, status=status))


def _whitened_gap(
    fit: Fit, L: Array, M: Array | None, C: Array, roundings: list[Array]
) -> tuple[Array, Array, Array, Array]:
    """`T` with `T T'` similar to `E⁻¹H`, both ranks, and whether the hypothesis can hold."""
    sampling, (of_terms, of_mixtures, of_values) = fit._sampling, roundings
    coef = jnp.concatenate([fit.coef, fit.intercept[:, None]], axis=1)
    gap, size = product(coef, L.T), product(jnp.abs(coef), jnp.abs(L.T))
    if M is not None:
        gap, size = product(M, gap), product(jnp.abs(M), size)
    gap, error = gap - C, jnp.maximum(of_terms, of_mixtures) * size + of_values * jnp.abs(C)

    terms = sort_conditions(sampling.whiten(L), of_terms * norm(sampling.magnitude(L).T))
    agrees = terms.agree(gap.T, error.T)
    gap, error = product(gap, terms.binding.T), product(error, jnp.abs(terms.binding.T))

    noise, slack = fit.cov_factor / sampling.unit[:, None], sampling.slack
    if M is None:
        gap, error = gap / sampling.unit[:, None], error / sampling.unit[:, None]
        # The fit has decided this rank, so the floor is put where it decides nothing.
        shrink = jnp.finfo(gap.dtype).eps ** 0.25
        directions = sort_conditions(noise, jnp.full_like(sampling.unit, shrink), fit.rank)
        directions = directions._replace(repeats=directions.repeats * shrink)
    else:
        rows = M * sampling.unit[None]
        mixtures = sort_conditions(rows, of_mixtures * norm(rows.T))
        agrees &= mixtures.agree(gap, error)
        binding = mixtures.binding
        gap, error = product(binding, gap), product(jnp.abs(binding), error)
        size = norm(product(product(jnp.abs(binding), jnp.abs(rows)), jnp.abs(noise)).T)
        rows = product(binding, rows)
        directions = sort_conditions(product(rows, noise), 1 + of_mixtures * size)
        slack = norm((rows * slack[None]).T) + of_mixtures * size
    agrees &= directions.agree(gap, slack[:, None] + error)
    return product(directions.binding, gap), directions.rank, terms.rank, agrees


def _roots(white: Array, count: Array) -> Float[Array, " s"]:
    if 1 in white.shape:
        return jnp.square(white).sum()[None]
    return keep_leading(jnp.linalg.svd(white, compute_uv=False), count) ** 2


def _four_tests(roots: Array, p: Array, q: Array, v: Array, agrees: Array) -> dict[str, FTest]:
    """Rao's, Pillai's, McKeon's and Roy's F, for ranks `p` and `q` and `v` residual degrees."""
    s, larger = jnp.minimum(p, q), jnp.maximum(p, q)
    spare = v - p - 1
    log_wilks, pillai = -jnp.log1p(roots).sum(), (roots / (1 + roots)).sum()
    rao = jnp.sqrt(jnp.where(s > 1, (p * p * q * q - 4) / or_one(p * p + q * q - 5), 1))
    # s - pillai, without the subtraction.
    remainder = keep_leading(1 / (1 + roots), s.astype(jnp.int32)).sum()
    # McKeon's moments exist only with rows to spare; Pillai and Samson's F needs none.
    mckeon = 4 + (p * q + 2) * (spare + 1) * (spare - 2) / or_one((p + q + 1) * spare + p * q + 2)
    hotelling_df = jnp.where(spare > 0, mckeon, s * spare + 2)
    hotelling_scale = jnp.where(spare > 0, spare / or_one(mckeon - 2), 1 / or_one(s))

    # Each row: the statistic, its limit under a contradiction, F df1 / df2, df1 and df2.
    wilks_df = (v - (p - q + 1) / 2) * rao - p * q / 2 + 1
    table = {
        "wilks": (jnp.exp(log_wilks), 0, jnp.expm1(-log_wilks / rao), p * q, wilks_df),
        "pillai": (pillai, pillai + 1, pillai / or_one(remainder), p * q, s * (v - p + s)),
        "hotelling": (roots.sum(), jnp.inf, roots.sum() * hotelling_scale, p * q, hotelling_df),
        "roy": (roots[0], jnp.inf, roots[0], larger * jnp.sign(s), v - larger + q),
    }
    statistic, limit, odds, df1, df2 = (
        jnp.stack([jnp.asarray(a, v.dtype) for a in column])
        for column in zip(*table.values(), strict=True)
    )
    f = odds * df2 / or_one(df1)
    pvalue = jnp.where(s > 0, f_tail(f, df1, df2), 1)
    statistic, f = jnp.where(agrees, statistic, limit), jnp.where(agrees, f, jnp.inf)
    columns = statistic, f, df1, df2, jnp.where(agrees, pvalue, 0)
    return {name: FTest(*row) for name, *row in zip(table, *columns, strict=True)}
