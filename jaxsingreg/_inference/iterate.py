"""Minimise `ln det(I + Z Z')` under linear conditions.

Iterated generalised least squares always descends, but when the conditions are far from
true it crawls along a curved valley for thousands of steps. So each round first takes a
Newton step along the valley, and lets least squares bring it back down.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import apply, diagonal, gram, indices, or_one, product, safe_sqrt, transpose
from .._core.batching import broadcast_lanes, choose, run_kernel
from .._core.factor import identity, in_lanes, loop, solve_upper, triangle
from .._core.rank import default_cutoff
from .._core.span import Cholesky, differentiable_cholesky
from .._core.tangents import carried_by

_CPU_CHUNK_ELEMENTS = 2**14
_LEAST_SQUARES_STEPS = 2


class Optimum(NamedTuple):
    """`Z`; the lower triangular factor of `I + Z Z'`, with its inverse; the search."""

    step: Array
    growth: Cholesky
    steps: Array
    converged: Array


def minimise(
    rows: Array, target: Array, df: Array, shape: tuple[int, int], max_steps: int
) -> Optimum:
    """The `Z` of this shape with `rows @ Z.ravel() = target`, for `df` orthonormal rows."""

    def kernel(*args: Array) -> tuple[Optimum, Array]:
        rows, target, df = broadcast_lanes(jax.tree.map(in_lanes, args))
        return _iterate(rows, target, df, shape, max_steps)

    chunk = max(_CPU_CHUNK_ELEMENTS // rows.size, 2)
    found, multipliers = run_kernel(kernel, rows, target, df, cpu_chunk=chunk)
    eye, unused = jnp.eye(shape[0], dtype=rows.dtype), indices(len(rows), 1) >= df

    def optimality(unknowns: Array) -> Array:
        step, multipliers = jnp.split(unknowns, [rows.shape[1]])
        matrix, pull = step.reshape(shape), apply(rows.T, multipliers).reshape(shape)
        stationary = matrix - pull - product(matrix, product(matrix.T, pull))
        met = jnp.where(unused, multipliers, apply(rows, step) - target)
        return jnp.concatenate([stationary.ravel(), met])

    solved = jnp.concatenate([found.step.ravel(), multipliers])
    carrier = lax.custom_root(
        optimality,
        solved,
        lambda _, solved: solved,
        lambda linear, right: jnp.linalg.solve(jax.jacfwd(linear)(solved), right),
    )
    step = carried_by(found.step, carrier[: rows.shape[1]].reshape(shape))
    growth = differentiable_cholesky(found.growth, eye + gram(step.T), jnp.ones_like(eye[0]))
    return found._replace(step=step, growth=growth)


class _Frame(NamedTuple):
    """Coordinates `V`, with `Z = upper' V`, in which the residuals at one `Z` are white.

    `basis` has orthonormal columns, and the conditions are `basis' V = place`. In lanes.
    """

    upper: Array
    basis: Array
    place: Array

    @classmethod
    def at(cls, step: Array, rows: Array, target: Array, df: Array) -> "_Frame":
        upper, count, lanes = _growth(step), len(rows), len(df)
        columns = product(upper, transpose(rows).reshape(len(upper), -1, lanes))
        columns = columns.reshape(-1, count, lanes)
        eye = identity(rows, count)
        unused = jnp.where(indices(count, 3) >= df[None, None], eye, 0)
        inverse = solve_upper(triangle(jnp.concatenate([columns, unused])), eye)
        return cls(upper, product(columns, inverse), apply(transpose(inverse), target))

    def free_part(self, v: Array) -> Array:
        bound = apply(transpose(self.basis), v.reshape(-1, v.shape[-1]))
        return v - apply(self.basis, bound).reshape(v.shape)


class _Search(NamedTuple):
    """The best `Z` and its value; the next to try, and the gain it promises; the trust radius."""

    step: Array
    value: Array
    trial: Array
    promised: Array
    radius: Array
    steps: Array
    converged: Array


def _growth(step: Array) -> Array:
    """The triangle `U` with `U'U = I + Z Z'`."""
    upper = triangle(jnp.concatenate([identity(step, len(step)), transpose(step)]))
    return upper * jnp.sign(diagonal(upper))[:, None]


def _inverse(upper: Array) -> Array:
    return solve_upper(upper, identity(upper, len(upper)))


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(0).sum(0)


def _times(factor: Array, a: Array) -> Array:
    return factor[None, None] * a


def _iterate(
    rows: Array, target: Array, df: Array, shape: tuple[int, int], max_steps: int
) -> tuple[Optimum, Array]:
    cutoff = default_cutoff(rows.dtype)

    def least_squares(_: Array, step: Array) -> Array:
        frame = _Frame.at(step, rows, target, df)
        step = product(transpose(frame.upper), apply(frame.basis, frame.place).reshape(step.shape))
        # Rounding grows with the length of the step; this puts it back on the conditions.
        left = target - apply(rows, step.reshape(-1, len(df)))
        return step + apply(transpose(rows), left).reshape(step.shape)

    def improve(old: _Search) -> _Search:
        trial = loop(_LEAST_SQUARES_STEPS, least_squares, old.trial)
        reached = jnp.log(diagonal(_growth(trial))).sum(0)
        size = 1 + jnp.sqrt(_dot(trial, trial))
        rounding = cutoff * size
        gain = old.value - reached + 4 * rounding
        step, value = choose(gain >= 0, (trial, reached), (old.step, old.value))
        radius = jnp.where(gain >= old.promised / 8, 2 * old.radius, old.radius / 4)
        radius = jnp.minimum(radius, size)

        frame = _Frame.at(step, rows, target, df)
        white = product(transpose(_inverse(frame.upper)), step)
        # Twice, or what rounding leaves of the bound part would look like a flat direction.
        gradient = frame.free_part(frame.free_part(white))
        slope = jnp.sqrt(_dot(gradient, gradient))

        def hessian(v: Array) -> Array:
            turn = product(v, transpose(white))
            return frame.free_part(v - product(turn + transpose(turn), white))

        tolerance = jnp.maximum(rounding / 4, slope * cutoff**0.5)
        newton = _truncated_newton(hessian, gradient, radius, tolerance)
        promised = -_dot(newton, gradient) / 2
        trial = step + product(transpose(frame.upper), newton)
        new = _Search(step, value, trial, promised, radius, old.steps + 1, slope <= rounding)
        return choose(old.converged, old, new)

    def unfinished(search: _Search) -> Array:
        is_finite = jnp.isfinite(search.promised) & jnp.isfinite(search.trial).all(0).all(0)
        return (~search.converged & (search.steps < max_steps) & is_finite).any()

    zero, none = jnp.zeros_like(target, shape=(*shape, len(df))), jnp.zeros_like(df)
    inf = zero[0, 0] + jnp.inf
    start = _Search(zero, inf, zero, zero[0, 0], inf, none, none > 0)
    step, *_, steps, converged = lax.while_loop(unfinished, improve, start)
    upper = _growth(step)
    inverse = _inverse(upper)
    pull = product(inverse, product(transpose(inverse), step))
    multipliers = apply(rows, pull.reshape(-1, len(df)))
    return Optimum(step, Cholesky(transpose(upper), inverse), steps, converged), multipliers


def _truncated_newton(
    hessian: Callable[[Array], Array], gradient: Array, radius: Array, tolerance: Array
) -> Array:
    """Steihaug's conjugate gradients: they stop at `radius`, or run to it if it curves down."""
    most = gradient.size // len(radius)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, point, residual, direction, done = state
        bent, square = hessian(direction), _dot(residual, residual)
        curvature, along, length = (_dot(direction, a) for a in (bent, point, direction))
        room = safe_sqrt(along**2 + length * (radius**2 - _dot(point, point)))
        to_edge = (room - along) / or_one(length)
        at_edge = square >= to_edge * curvature
        stride = jnp.where(at_edge, to_edge, square / or_one(curvature))
        point, residual = point + _times(stride, direction), residual - _times(stride, bent)
        left = _dot(residual, residual)
        direction = residual + _times(left / or_one(square), direction)
        new = (point, residual, direction, at_edge | (left <= tolerance**2))
        return count + 1, *choose(done, state[1:], new)

    done = _dot(gradient, gradient) <= tolerance**2
    start = (jnp.int32(0), jnp.zeros_like(gradient), -gradient, -gradient, done)
    return lax.while_loop(lambda state: (state[0] < most) & ~state[-1].all(), advance, start)[1]
