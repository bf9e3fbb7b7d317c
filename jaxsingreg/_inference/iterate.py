"""Minimise `ln det(I + Z Z')` under linear conditions, by iterated generalised least squares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import apply, diagonal, gram, indices, product, transpose
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import identity, in_lanes, solve_upper, triangle
from .._core.rank import default_cutoff
from .._core.span import Cholesky, differentiable_cholesky
from .._core.tangents import carried_by

_CPU_CHUNK_ELEMENTS = 2**14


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


def _growth(step: Array) -> Array:
    """The triangle `U` with `U'U = I + Z Z'`. In lanes."""
    upper = triangle(jnp.concatenate([identity(step, len(step)), transpose(step)]))
    return upper * jnp.sign(diagonal(upper))[:, None]


def _in_metric(rows: Array, df: Array, upper: Array) -> tuple[Array, Array]:
    """The conditions on `V`, for `Z = U'V`, as columns; and their triangle. In lanes."""
    count, lanes = len(rows), rows.shape[-1]
    columns = product(upper, transpose(rows).reshape(len(upper), -1, lanes))
    columns = columns.reshape(-1, count, lanes)
    unused = jnp.where(indices(count, 3) >= df[None, None], identity(rows, count), 0)
    return columns, triangle(jnp.concatenate([columns, unused]))


def _iterate(
    rows: Array, target: Array, df: Array, shape: tuple[int, int], max_steps: int
) -> tuple[Optimum, Array]:
    cutoff = default_cutoff(rows.dtype)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, _, steps, converged = state
        upper = _growth(step)
        columns, root = _in_metric(rows, df, upper)
        half = solve_upper(transpose(root)[::-1, ::-1], target[::-1, None])[::-1]
        multipliers = solve_upper(root, half)[:, 0]
        better = product(transpose(upper), apply(columns, multipliers).reshape(step.shape))
        # Rounding grows with the length of the step; this puts it back on the conditions.
        left = target - apply(rows, better.reshape(-1, len(df)))
        better += apply(transpose(rows), left).reshape(step.shape)
        moved = jnp.abs(better - step).max(1) / (1 + jnp.abs(better).max(1).max(0))[None]
        new = (better, multipliers, steps + 1, moved.max(0) <= cutoff**0.8)
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.broadcast_to(converged, a.shape), a, b), state, new
        )

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (~state[3] & (state[2] < max_steps) & jnp.isfinite(state[1]).all(0)).any()

    zero = jnp.zeros_like(target, shape=(*shape, len(df)))
    start = (zero, jnp.zeros_like(target), jnp.zeros_like(df), jnp.zeros_like(df, bool))
    step, multipliers, steps, converged = lax.while_loop(unfinished, improve, start)
    upper = _growth(step)
    growth = Cholesky(transpose(upper), solve_upper(upper, identity(upper, len(upper))))
    return Optimum(step, growth, steps, converged), multipliers
