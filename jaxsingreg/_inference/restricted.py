"""Maximum likelihood under restrictions across equations."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import finite_or_zero, gram, norm, or_one, pad_to, product, safe_sqrt
from .._core.host import host_rule
from .._core.inputs import as_count, as_vector, as_weight_rows, blank_where, cast, cutoff_for
from .._core.rank import default_cutoff
from .._core.results import describe, each_member, status_of
from .._regression.fit import fit
from .._regression.linear import Linear
from .._regression.result import Fit
from .._regression.status import Status
from .conditions import rounding_in, sort_conditions
from .iterate import minimise
from .outcomes import LikelihoodRatio, likelihood_ratio, refuse_on_host
from .restrictions import Restated, restate


class RestrictedFit(Linear):
    """The maximum-likelihood estimate under linear restrictions.

    Attributes
    ----------
    coef, intercept, cov, cov_factor, rank, nobs, nll
        As in `Fit`. The noise keeps the rank and support of the unrestricted fit.
    lr_test
        The likelihood-ratio test. Its `df` counts the restrictions that bind.
    converged, steps
        Whether the iteration settled, and how long it ran.
    unrestricted
        The `Fit` without restrictions.
    status
        Flags of `Status`. With `CONTRADICTORY` the estimates are NaN and the p-value 0.
    """

    coef: Float[Array, "*batch p n"]
    intercept: Float[Array, "*batch p"]
    cov: Float[Array, "*batch p p"]
    cov_factor: Float[Array, "*batch p p"]
    rank: Int[Array, "*batch"]
    nobs: Float[Array, "*batch"]
    nll: Float[Array, "*batch"]
    lr_test: LikelihoodRatio
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    unrestricted: Fit
    _restated: Restated = eqx.field(repr=False)
    _growth: Array = eqx.field(repr=False)

    @host_rule
    def stderr(self) -> Float[Array, "*batch p n"]:
        """Large-sample standard errors of `coef`, with divisor `N - x_rank + df / rank`.

        They are zero for a coefficient that the restrictions fix, and NaN for one that
        collinear regressors leave undetermined.
        """
        return _stderr(self)[0]

    @host_rule
    def intercept_stderr(self) -> Float[Array, "*batch p"]:
        """Standard errors of `intercept`; zeros if none was fitted."""
        return _stderr(self)[1]

    def __repr__(self) -> str:
        return describe(self, "rank", "nobs", "nll", "status", "coef", "intercept", "lr_test")

    def _parameters(self) -> Array:
        return self.unrestricted._parameters() - self.lr_test.df


@host_rule
def fit_restricted(
    x: Any,
    y: Any,
    restrictions: Any,
    values: Any = None,
    *,
    max_steps: int = 500,
    **fit_options: Any,
) -> RestrictedFit:
    """Fit `y = Θx + e` under `restrictions @ Θ.ravel() = values`, with every equation kept.

    Generalised least squares on the support of the noise is iterated, from the
    unrestricted covariance and with Newton steps between, to a maximum of the likelihood.
    Restrictions that repeat each other or an exact relation, or that only choose among
    collinear regressors, cost no degree of freedom. Those that contradict one raise
    `ValueError`, or in JAX arrays set `Status.CONTRADICTORY`.

    Parameters
    ----------
    x, y, **fit_options
        As in `fit`.
    restrictions
        `(k, p * n)` weights on `coef.ravel()`, equation after equation. With
        `p * (n + 1)` columns, each equation ends with a weight on its intercept.
    values
        `(k,)` or a scalar. By default zero.
    max_steps
        The most iterations.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> shares = [[0.2, 0.8], [0.4, 0.6], [0.3, 0.7], [0.6, 0.4], [0.5, 0.5]]
    >>> flat = jsr.fit_restricted([1, 2, 3, 4, 5], shares, [[1, 0], [0, 1]], intercept=True)
    >>> print(flat.intercept, flat.lr_test.df)
    [0.4 0.6] 1
    """
    max_steps = as_count("max_steps", max_steps)
    free = fit(x, y, **fit_options)
    p, n = free.coef.shape
    widths = {p * n: "p * n"} | ({p * (n + 1): "p * (n + 1)"} if free._sampling.intercept else {})
    restrictions = as_weight_rows("restrictions", restrictions, widths, least=0)
    values = as_vector("values", 0.0 if values is None else values, len(restrictions))
    cutoffs = tuple(map(cutoff_for, (free.coef, restrictions, values)))
    result = _restrict(free, restrictions, values, cutoffs, max_steps)
    refuse_on_host(result.status, Status.CONTRADICTORY, x, y, restrictions, values)
    return result


@functools.partial(jax.jit, static_argnums=(3, 4))
def _restrict(
    free: Fit, restrictions: Array, values: Array, cutoffs: tuple[float, ...], max_steps: int
) -> RestrictedFit:
    restrictions, values = cast((restrictions, values), free.coef.dtype)
    failed = ~(jnp.isfinite(restrictions).all() & jnp.isfinite(values).all())
    failed |= ~jnp.isfinite(free.nll)
    usable, restrictions, values = finite_or_zero((free, restrictions, values))
    (p, n), count = free.coef.shape, len(restrictions)
    given = restrictions.reshape(count, p, restrictions.shape[1] // p)
    given, values = pad_to(given, max(count, 1), p, n + 1), pad_to(values, max(count, 1))

    cutoff = rounding_in(given, cutoffs[1], cutoffs[0])
    restated = restate(usable, given, values, cutoff, rounding_in(values, cutoffs[2], cutoffs[0]))
    optimum = minimise(restated.rows, restated.target, restated.df, (p, n + 1), max_steps)
    change = restated.change(optimum.step)
    factor = product(usable.cov_factor, optimum.growth.factor)
    statistic = 2 * usable.nobs * jnp.log(jnp.diagonal(optimum.growth.factor)).sum()

    # Relations that come from too few rows neither bind nor can be contradicted.
    too_few = free.status & jnp.int32(Status.TOO_FEW_SAMPLES) > 0
    contradictory = ~restated.agrees & ~failed & ~too_few
    flags = {
        Status.NONFINITE: failed,
        Status.NEAR_CUTOFF: (restated.df < count) & usable._sampling.blurs_intercept(cutoff),
        Status.CONTRADICTORY: contradictory,
        Status.NOT_CONVERGED: ~optimum.converged & ~failed & restated.agrees,
    }
    estimates = {
        "coef": usable.coef + change[:, :n],
        "intercept": usable.intercept + change[:, n],
        "cov": gram(factor.T),
        "cov_factor": factor,
        "nll": usable.nll + statistic / 2,
        "_growth": optimum.growth.factor,
    }
    statistic = jnp.where(contradictory, jnp.inf, statistic)
    lr_test = likelihood_ratio(statistic, restated.df, free.rank, usable.nobs, usable.dof)
    return RestrictedFit(
        **blank_where(failed | ~restated.agrees, estimates),
        rank=free.rank,
        nobs=free.nobs,
        lr_test=blank_where(failed | too_few, lr_test),
        converged=optimum.converged & ~failed & restated.agrees,
        steps=optimum.steps,
        status=free.status | status_of(flags),
        unrestricted=free,
        _restated=restated,
    )


@jax.jit
def _stderr(result: RestrictedFit) -> tuple[Array, Array]:
    errors = each_member(_all_stderr, result, result.rank.ndim)
    return errors[..., :-1], errors[..., -1]


def _all_stderr(result: RestrictedFit) -> Array:
    restated, growth = finite_or_zero((result._restated, result._growth))
    (p, terms), dtype = restated.known.shape, growth.dtype
    linear = restated._replace(exact_gap=0 * restated.exact_gap, given_gap=0 * restated.given_gap)
    # Z = growth @ V, where V is white noise confined to the null space of these rows.
    rows = restated.rows.reshape(-1, p, terms)
    rows = jax.vmap(product, (None, 0))(growth.T, rows).reshape(-1, p * terms)
    rows = product(sort_conditions(rows, jnp.full_like(rows[:, 0], 0.25)).binding, rows)

    def add_direction(variance: Array, index: Array) -> tuple[Array, None]:
        picked = jax.nn.one_hot(index * terms + jnp.arange(terms), p * terms, dtype=dtype)
        free = (picked - product(product(picked, rows.T), rows)).reshape(terms, p, terms)
        changes = jax.vmap(lambda v: linear.change(product(growth, v)) / scale)(free)
        return variance + jnp.square(changes).sum(0), None

    scale = norm(product(restated.noise, growth).T) * restated.unit
    scale = or_one(scale)[:, None] * or_one(norm(restated.whitener.T))[None]
    scale = lax.stop_gradient(scale)
    variance = lax.scan(add_direction, jnp.zeros_like(scale), jnp.arange(p))[0]
    variance = jnp.where(variance > default_cutoff(dtype) ** 2, variance, 0)
    dof = result.unrestricted.dof + restated.df.astype(dtype) / or_one(result.rank).astype(dtype)
    known = restated.known & (dof > 0) & ~jnp.isnan(result.nll)
    return jnp.where(known, scale * safe_sqrt(variance / or_one(dof)), jnp.nan)
