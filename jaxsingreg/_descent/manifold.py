"""The likelihood on the manifold of coefficients and covariances of fixed rank.

A step is taken in a chart centred on the current point and measured in its own noise, so
the curvature near the optimum is about 1 however the data are conditioned.

Off the support the likelihood is zero, which no gradient can see. A support that is free
to turn is held by the penalty `|residuals outside it|² / 2ε`. The penalty is exact: for any
`ε` below the smallest noise eigenvalue, the only stable point is the constrained optimum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import indices, norm, or_one, pad_to, product
from .._core.batching import run_kernel
from .._core.rank import as_floor, reveal
from .._core.reduce import reduce_rows
from .._distributions.covariance import analyse_factor
from .._distributions.normal import log_normaliser


class Problem(NamedTuple):
    """The data, centred if there is an intercept and with `y` scaled to unit spread.

    Attributes
    ----------
    x
        Ends in a column of ones if there is an intercept.
    whitener
        Makes the columns of `x` orthonormal or zero. It never sees `y`.
    """

    x: Array
    y: Array
    whitener: Array
    x_mean: Array
    y_mean: Array
    y_scale: Array


class Point(NamedTuple):
    """Coefficients `(n, p)` and a covariance, for the scaled data.

    Attributes
    ----------
    basis
        Orthogonal; its first `rank` columns span the support.
    precision
        Lower triangular, and whitens residuals in that basis. The identity past `rank`.
    """

    coef: Array
    basis: Array
    precision: Array
    rank: Array


class Step(NamedTuple):
    """Coordinates of the chart around a point: the parameters that optax sees."""

    coef: Array
    stretch: Array
    tilt: Array


def scaled_problem(x: Array, y: Array, intercept: bool, cutoff: float) -> Problem:
    root = len(x) ** 0.5
    x_size, y_size = norm(x) / root, norm(y) / root
    x_mean, y_mean = (a.mean(0) * float(intercept) for a in (x, y))
    x, y = x - x_mean[None], y - y_mean[None]
    spread = norm(y) / root
    y_scale = jnp.where(spread > cutoff * y_size, spread, y_size)
    # A response of zeros has no scale; with the smallest, its errors outweigh no other's.
    smallest = jnp.where(y_scale > 0, y_scale, y_scale.max()).min()
    y_scale = or_one(jnp.maximum(y_scale, smallest))
    if intercept:
        x, x_size = jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), jnp.append(x_size, 1)
    whitener = _whitener(x, as_floor(cutoff * x_size)) if x.size else x[:0].T
    return Problem(x, y / y_scale[None], whitener, x_mean, y_mean, y_scale)


def _whitener(x: Array, floor: Array) -> Array:
    def kernel(x: Array, floor: Array) -> Array:
        factor, floor = reduce_rows([x], None, False).factor, floor.T
        return reveal(factor / floor[None], len(factor))[0].inverse() / floor[:, None]

    return run_kernel(kernel, x, floor, cpu_chunk=64)


def _inverse(a: Array) -> Array:
    """Gauss-Jordan, for matrices that need no pivoting.

    Batched LAPACK calls that overlap, as these would, can deadlock jax 0.10.2.
    """

    def eliminate(index: Array, a: Array) -> Array:
        row = a[index] / a[index, index]
        return (a - jnp.outer(a[:, index], row)).at[index].set(row)

    both = jnp.concatenate([a, jnp.eye(len(a), dtype=a.dtype)], axis=1)
    return lax.fori_loop(0, len(a), eliminate, both)[:, len(a) :]


class Chart:
    """The neighbourhood of a point.

    Attributes
    ----------
    active
        Ones where a coordinate of a `Step` moves the point.
    factor
        Undoes `point.precision` on the support, and is zero outside it.
    leeway
        `sqrt(ε)`, the unit of the residuals outside the support.
    """

    def __init__(self, problem: Problem, point: Point, is_free: bool) -> None:
        self.problem, self.point, self.is_free = problem, point, is_free
        inside = (indices(len(point.basis), 1) < point.rank).astype(point.basis.dtype)
        outside = (1 - inside) * float(is_free)
        used = (problem.whitener != 0).any(0).astype(inside.dtype)
        self.inside, self.outside = inside, outside
        self.active = Step(
            coef=jnp.outer(used, inside + outside),
            stretch=jnp.tril(jnp.outer(inside, inside)),
            tilt=jnp.outer(inside, outside),
        )
        # The Frobenius norm keeps ε below a quarter of the smallest eigenvalue.
        self.leeway = 1 / or_one(2 * norm((point.precision * inside[None]).ravel()))
        self.factor = _inverse(point.precision) * inside[None]

    def origin(self) -> Step:
        return jax.tree.map(jnp.zeros_like, self.active)

    def move(self, step: Step) -> Point:
        coef, stretch, tilt = jax.tree.map(jnp.multiply, step, self.active)
        point, eye = self.point, jnp.eye(len(self.inside), dtype=coef.dtype)
        noise = product(self.factor + self.leeway * jnp.diag(self.outside), point.basis.T)
        shift = product(self.problem.whitener, product(coef, noise))
        # The curvature along a log standard deviation is 2.
        stretch = jnp.tril(stretch, -1) + jnp.diag(jnp.exp(jnp.diagonal(stretch) / 2**0.5))
        basis = point.basis
        if self.is_free:
            turn = self.leeway * product(point.precision, tilt)
            # Cayley's transform of a skew matrix is a rotation.
            basis = product(basis, 2 * _inverse(eye + (turn - turn.T) / 2) - eye)
        return Point(point.coef + shift, basis, product(point.precision, stretch), point.rank)

    def _squares(self, point: Point) -> tuple[Array, Array]:
        """Mean squared residuals: whitened inside the support, and in `ε` outside."""
        problem = self.problem
        residuals = product(problem.y - product(problem.x, point.coef), point.basis)
        white = jnp.square(product(residuals, point.precision)).mean(0)
        return (white * self.inside).sum(), (white * self.outside).sum() / self.leeway**2

    def loss(self, step: Step) -> Array:
        """φ per row with its penalty, less a constant."""
        growth = jnp.trace(step.stretch * self.active.stretch) / 2**0.5
        return sum(self._squares(self.move(step))) / 2 - growth

    def cov_factor(self) -> Array:
        return product(self.point.basis, self.factor.T)

    def nll(self, units: Array) -> Array:
        """φ at the point when `y` has these units, without the penalty."""
        span = analyse_factor("factor", units[:, None] * self.cov_factor()).span
        return len(self.problem.y) / 2 * (log_normaliser(span) + self._squares(self.point)[0])


def point_at(coef: Array, factor: Array) -> Point:
    """The point with covariance `factor @ factor.T`."""
    span = analyse_factor("factor", factor).span
    side = len(factor)
    basis = span.support + span.relations[::-1].T
    outside = (indices(side, 1) >= span.rank).astype(basis.dtype)
    precision = pad_to(product(basis.T, span.whitener), side, side)
    return Point(coef, basis, jnp.tril(precision) + jnp.diag(outside), span.rank)


def scaled_coef(problem: Problem, coef: Array, intercept: Array | None) -> Array:
    """A user's `(p, n)` coefficients as a point's. Without `intercept`, the best one."""
    rows = [coef.T]
    if problem.x.shape[1] > coef.shape[1]:
        at_mean = problem.y_mean[None]
        if intercept is not None:
            at_mean = intercept[None] + product(problem.x_mean[None], coef.T)
        rows.append(at_mean - problem.y_mean[None])
    return jnp.concatenate(rows) / problem.y_scale[None]


def user_coef(problem: Problem, coef: Array) -> tuple[Array, Array]:
    """A point's coefficients as a user's `coef` and `intercept`."""
    slopes, constant = jnp.split(coef * problem.y_scale[None], [len(problem.x_mean)])
    return slopes.T, problem.y_mean + constant.sum(0) - product(problem.x_mean[None], slopes)[0]
