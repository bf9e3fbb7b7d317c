"""Descend the likelihood from a random start with an optax optimiser."""

import functools
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import finite_or_zero, gram, indices, product
from .._core.host import host_rule
from .._core.inputs import (
    Rows,
    as_count,
    as_flag,
    as_rank,
    as_rows,
    blank_where,
    cast,
    cutoff_for,
    working_dtype,
)
from .._core.results import describe
from .._regression.fit import fit
from .._regression.result import Fit
from .._regression.status import Status
from .manifold import Chart, Point, Problem, Step, point_at, scaled_coef, scaled_problem, user_coef

_LBFGS = optax.lbfgs()
# Where rounding keeps the gradient above the tolerance, it may stall this far above it.
_STALL_FACTOR, _STALL_STEPS = 30, 10
# A chart is trusted while no standard deviation changes by more than a few times.
_MOST_STRETCH = 2


class History(NamedTuple):
    """φ and the gradient norm from the start on. After the last step they stay level."""

    nll: Float[Array, "*batch steps"]
    grad_norm: Float[Array, "*batch steps"]


class Descent(eqx.Module):
    """Where a descent ended.

    Attributes
    ----------
    coef, intercept, cov, rank, nll
        As in `Fit`. With collinear `x`, `coef` is any solution, not the shortest.
    history
        A `History` of `max_steps + 1` entries.
    steps, converged
        The steps taken, and whether the gradient vanished by then.
    """

    coef: Float[Array, "*batch p n"]
    intercept: Float[Array, "*batch p"]
    cov: Float[Array, "*batch p p"]
    rank: Int[Array, "*batch"]
    nll: Float[Array, "*batch"]
    history: History
    steps: Int[Array, "*batch"]
    converged: Bool[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "converged", "steps", "rank", "nll", "coef", "intercept", "cov")


class Settings(NamedTuple):
    """The choices that are fixed before tracing."""

    intercept: bool
    free: bool
    optimizer: optax.GradientTransformation
    max_steps: int
    cutoff: float
    dtype: np.dtype


@host_rule
def descend(
    x: Any,
    y: Any,
    key: Array,
    *,
    intercept: bool = False,
    rank: int | Array | None = None,
    support: Literal["detected", "free"] = "detected",
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 500,
) -> Descent:
    """Minimise the likelihood over coefficients and covariances of fixed rank.

    The descent starts at random and evaluates φ from the rows at every step. Its result
    is a constant of differentiation: for derivatives use `fit`.

    Parameters
    ----------
    x, y, intercept, rank
        As in `fit`.
    key
        Draws the start.
    support
        `"detected"` takes from the closed form the support and the exact relations that
        feasibility forces. `"free"` takes only the rank, and learns the support too.
    optimizer
        Any optax optimiser; by default `optax.lbfgs()`. Steps are measured in the current
        noise, so a learning rate near 0.1 suits any data.
    max_steps
        The most steps to take. It stops once the gradient is below `sqrt(eps) / 2`.
    """
    rows, settings = checked(x, y, intercept, support, optimizer, max_steps)
    return _descend(rows.x, rows.y, key, as_rank(rank, rows.y.shape[1]), settings)


def checked(
    x: Any, y: Any, intercept: Any, support: Any, optimizer: Any, max_steps: Any
) -> tuple[Rows, Settings]:
    rows = as_rows(x, y)
    if support not in ("detected", "free"):
        raise ValueError(f'support is {support!r}, but must be "detected" or "free"')
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(
            f"optimizer must be an optax optimiser such as optax.adam(0.1), not {optimizer!r}"
        )
    return rows, Settings(
        intercept=as_flag("intercept", intercept),
        free=support == "free",
        optimizer=_LBFGS if optimizer is None else optimizer,
        max_steps=as_count("max_steps", max_steps),
        cutoff=cutoff_for(rows.x),
        dtype=working_dtype(rows.x, rows.y),
    )


def prepare(
    x: Array, y: Array, rank: Array | None, settings: Settings
) -> tuple[Problem, Fit, Array]:
    """The scaled problem, the closed form, and whether the data are not finite."""
    x, y = lax.stop_gradient((x, y))
    closed = fit(x, y, intercept=settings.intercept, rank=rank)
    failed = closed.status & int(Status.NONFINITE) != 0
    x, y = (jnp.where(failed, 0, a) for a in cast((x, y), settings.dtype))
    problem = scaled_problem(x, y, settings.intercept, settings.cutoff)
    return problem, finite_or_zero(cast(closed, settings.dtype)), failed


@functools.partial(jax.jit, static_argnums=4)
def _descend(x: Array, y: Array, key: Array, rank: Array | None, settings: Settings) -> Descent:
    problem, closed, failed = prepare(x, y, rank, settings)
    chart, history, steps, converged = minimise(problem, closed, key, settings, problem.y_scale)
    coef, intercept = user_coef(problem, chart.point.coef)
    cov = gram((problem.y_scale[:, None] * chart.cov_factor()).T)
    result = Descent(
        coef, intercept, cov, chart.point.rank, history.nll[-1], history, steps, converged & ~failed
    )
    return blank_where(failed, result)


def _random_start(problem: Problem, closed: Fit, key: Array, free: bool) -> Point:
    side, dtype = problem.y.shape[1], problem.y.dtype
    regressors = problem.whitener.shape[1]
    draws = jax.random.normal(key, (regressors + 2 * side, side), dtype)
    coef, turn, stretch = jnp.split(draws, [regressors, regressors + side])
    coef = product(problem.whitener, coef) / max(regressors, 1) ** 0.5
    if free:
        basis = point_at(coef, turn).basis
    else:
        basis = point_at(coef, closed.cov_factor / problem.y_scale[:, None]).basis
    inside = (indices(side, 1) < closed.rank).astype(dtype)
    if not free:
        forced = scaled_coef(problem, closed.coef, None)
        support = basis * inside[None]
        coef = forced + product(product(coef - forced, support), support.T)
    stretch *= jnp.outer(inside, inside) / (2 * side**0.5)
    precision = jnp.tril(stretch, -1) + jnp.diag(jnp.exp(jnp.diagonal(stretch)))
    return Point(coef, basis, precision, closed.rank)


class _State(NamedTuple):
    point: Point
    travelled: Step
    step: Step
    gradient: Step
    optimizer: optax.OptState
    history: History
    steps: Array
    best: Array
    best_step: Array
    converged: Array
    done: Array


def _forget_curvature(forget: Array, memory: Any) -> Any:
    """Restart L-BFGS where a change of chart has shown it negative curvature."""

    def is_lbfgs(node: Any) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    def restart(node: Any) -> Any:
        if not is_lbfgs(node):
            return node
        return optax.tree.where(forget, optax.tree.zeros_like(node), node)

    return jax.tree.map(restart, memory, is_leaf=is_lbfgs)


def minimise(
    problem: Problem, closed: Fit, key: Array, settings: Settings, units: Array
) -> tuple[Chart, History, Array, Array]:
    """The last chart, the history with `y` in `units`, the steps, and convergence."""
    optimizer = optax.with_extra_args_support(settings.optimizer)
    tolerance = float(jnp.finfo(problem.y.dtype).eps) ** 0.5 / 2
    times = indices(settings.max_steps + 1, 1)

    def advance(state: _State) -> _State:
        chart = Chart(problem, state.point, settings.free)
        value, gradient = jax.value_and_grad(chart.loss)(chart.origin())
        size = optax.tree.norm(gradient)
        entry = History(chart.nll(units), size)
        history = jax.tree.map(lambda a, new: a.at[state.steps].set(new), state.history, entry)
        best_step = jnp.where(size < state.best, state.steps, state.best_step)
        stalled = (size < _STALL_FACTOR * tolerance) & (state.steps >= best_step + _STALL_STEPS)
        converged = (size < tolerance) | stalled
        done = converged | ~jnp.isfinite(size) | (state.steps >= settings.max_steps)

        # The optimiser's memory carries over from chart to chart, as if they were one.
        def loss(travelled: Step) -> Array:
            return chart.loss(optax.tree.sub(travelled, state.travelled))

        bend: Any = optax.tree.vdot(optax.tree.sub(gradient, state.gradient), state.step)
        memory = _forget_curvature(bend <= 0, state.optimizer)
        step: Any
        step, memory = optimizer.update(
            gradient, memory, state.travelled, value=value, grad=gradient, value_fn=loss
        )
        step = optax.tree.scale(
            1 / jnp.maximum(jnp.abs(step.stretch).max() / _MOST_STRETCH, 1), step
        )
        point = optax.tree.where(done, state.point, chart.move(step))
        return _State(
            point=point,
            travelled=optax.tree.add(state.travelled, step),
            step=step,
            gradient=gradient,
            optimizer=memory,
            history=history,
            steps=jnp.where(done, state.steps, state.steps + 1),
            best=jnp.minimum(state.best, size),
            best_step=best_step,
            converged=converged,
            done=done,
        )

    point = _random_start(problem, closed, key, settings.free)
    origin = Chart(problem, point, settings.free).origin()
    zeros, zero, false = jnp.zeros(len(times), problem.y.dtype), jnp.int32(0), jnp.array(False)
    # optax's line search mixes integer and floating types.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        start = _State(
            point,
            origin,
            origin,
            origin,
            optimizer.init(origin),
            History(zeros, zeros),
            zero,
            zeros[0] + jnp.inf,
            zero,
            false,
            false,
        )
        end = lax.while_loop(lambda state: ~state.done, advance, start)
    history = jax.tree.map(lambda a: a[jnp.minimum(times, end.steps)], end.history)
    return Chart(problem, end.point, settings.free), history, end.steps, end.converged
