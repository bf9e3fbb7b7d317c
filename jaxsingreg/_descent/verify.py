"""Hold an estimate against descent and against the conditions for a minimum."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from .._core.arithmetic import apply, finite_or_zero, gram, norm, or_one, product, symmetric
from .._core.host import host_rule
from .._core.inputs import as_coef, as_rank, as_vector, blank_where, cast
from .._core.results import describe
from .._distributions.likelihood import nll
from .._distributions.normal import SingularNormal
from .descend import Settings, checked, minimise, prepare
from .manifold import Chart, point_at, scaled_coef, user_coef

_LANCZOS_STEPS = 48


class Verification(eqx.Module):
    """How an estimate compares with descent. No field depends on units.

    Attributes
    ----------
    coef_error
        The largest difference in a response's fitted values, over its spread.
    cov_error
        The relative difference in covariance, with each response scaled to unit spread.
    nll_gap
        φ at the estimate less φ after descent; `+inf` if the residuals leave its support.
    grad_norm, min_curvature
        The gradient and the Hessian's smallest eigenvalue at the estimate, in steps
        measured in its own noise, where a maximum likelihood has 0 and about 1.
    converged
        Whether the descent converged. If not, nothing is verified.
    ok
        Whether all of these say that the estimate is the minimum.
    """

    coef_error: Float[Array, "*batch"]
    cov_error: Float[Array, "*batch"]
    nll_gap: Float[Array, "*batch"]
    grad_norm: Float[Array, "*batch"]
    min_curvature: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    ok: Bool[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(
            self,
            "ok",
            "converged",
            "coef_error",
            "cov_error",
            "nll_gap",
            "grad_norm",
            "min_curvature",
        )


@host_rule
def verify(
    x: Any,
    y: Any,
    key: Array,
    *,
    estimate: tuple[Any, ...] | None = None,
    intercept: bool = False,
    rank: int | Array | None = None,
    support: Literal["detected", "free"] = "free",
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 500,
    tolerance: float | None = None,
) -> Verification:
    """Check that an estimate is the rank-constrained maximum likelihood.

    Parameters
    ----------
    x, y, key, intercept, rank, support, optimizer, max_steps
        As in `descend`.
    estimate
        `(coef, cov)`, or `(coef, cov, intercept)`; by default the closed form. `cov` may
        be a `SingularNormal`. A missing intercept is taken as the best one.
    tolerance
        The largest error and gradient that are `ok`. By default `eps^(1/3)`: 6e-6 in
        float64 and 5e-3 in float32.
    """
    rows, settings = checked(x, y, intercept, support, optimizer, max_steps)
    responses = rows.y.shape[1]
    if estimate is not None:
        if not isinstance(estimate, tuple | list) or not 2 <= len(estimate) <= 2 + intercept:
            raise TypeError(
                "estimate must be (coef, cov), or (coef, cov, intercept) with intercept=True"
            )
        coef, cov, *constant = estimate
        noise = cov if isinstance(cov, SingularNormal) else SingularNormal(0, cov)
        if noise.mean.shape != (responses,):
            raise ValueError(f"cov is for {len(noise.mean)} responses, but y has {responses}")
        constant = as_vector("intercept", constant[0], responses) if constant else None
        estimate = as_coef(coef, rows.y.shape[1], rows.x.shape[1]), noise, constant
    tolerance = float(jnp.finfo(settings.dtype).eps) ** (1 / 3) if tolerance is None else tolerance
    return _verify(rows.x, rows.y, key, estimate, as_rank(rank, responses), tolerance, settings)


@functools.partial(jax.jit, static_argnums=6)
def _verify(
    x: Array,
    y: Array,
    key: Array,
    estimate: tuple[Array, SingularNormal, Array | None] | None,
    rank: Array | None,
    tolerance: float,
    settings: Settings,
) -> Verification:
    problem, closed, failed = prepare(x, y, rank, settings)
    given = estimate or (closed.coef, closed.noise, None)
    coef, noise, constant = lax.stop_gradient(cast(given, settings.dtype))
    coef, factor = scaled_coef(problem, coef, constant), noise.factor / problem.y_scale[:, None]
    failed |= ~(jnp.isfinite(coef).all() & jnp.isfinite(factor).all())
    chart = Chart(problem, point_at(*finite_or_zero((coef, factor))), True)

    start_key, probe_key = jax.random.split(key)
    units = jnp.ones_like(problem.y_scale)
    end, history, _, converged = minimise(problem, closed, start_key, settings, units)
    moved = product(problem.x, chart.point.coef - end.point.coef)
    coef_error = norm(moved).max() / len(moved) ** 0.5
    cov, reached = gram(factor.T), gram(end.cov_factor().T)
    cov_error = norm((cov - reached).ravel()) / or_one(norm(reached.ravel()))
    gap = chart.nll(units) - history.nll[-1]
    if rank is None:
        slopes, constant = user_coef(problem, coef)
        x, y = lax.stop_gradient((x, y))
        gap = jnp.where(nll(slopes, noise, x, y, intercept=constant) == jnp.inf, jnp.inf, gap)

    active, unravel = ravel_pytree(chart.active)
    gradient, curvature = jax.linearize(jax.grad(lambda v: chart.loss(unravel(v))), 0 * active)
    grad_norm = norm(gradient)
    lowest = _lowest_eigenvalue(curvature, active, probe_key)
    worst = jnp.stack([coef_error, cov_error, grad_norm, jnp.abs(gap) / len(y)]).max()
    ok = converged & (worst <= tolerance) & (lowest > 0) & (chart.point.rank == closed.rank)
    result = Verification(
        coef_error, cov_error, gap, grad_norm, lowest, converged & ~failed, ok & ~failed
    )
    return blank_where(failed, result)


def _lowest_eigenvalue(multiply: Callable[[Array], Array], active: Array, key: Array) -> Array:
    """Lanczos on the active coordinates; exact when there are few, and `inf` with none."""
    steps = min(_LANCZOS_STEPS, len(active))
    probes = jax.random.normal(key, (steps, len(active)), active.dtype) * active[None]

    def extend(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, images = state
        # A trace of a fresh probe carries on where an invariant subspace would end it.
        last = images[index - 1]
        vector = last + 1e-3 * or_one(norm(last)) * probes[index] / len(active) ** 0.5
        for _ in range(2):
            vector -= apply(basis.T, apply(basis, vector))
        vector = jnp.where(
            index < (active > 0).sum(dtype=index.dtype), vector / or_one(norm(vector)), 0
        )
        return basis.at[index].set(vector), images.at[index].set(multiply(vector))

    basis, images = lax.fori_loop(0, steps, extend, (0 * probes, 0 * probes))
    projected = finite_or_zero(symmetric(product(basis, images.T)))
    unused = jnp.where((basis == 0).all(1), jnp.abs(projected).sum(), 0)
    return jnp.where(active.any(), jnp.linalg.eigvalsh(projected + jnp.diag(unused))[0], jnp.inf)
