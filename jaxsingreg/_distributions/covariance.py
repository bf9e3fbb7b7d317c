"""Find the rank and support of a covariance that the user gives, whole or as a factor."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import (
    diagonal,
    gram,
    norm,
    or_one,
    pad_to,
    product,
    reduce_each,
    symmetric,
    transpose,
)
from .._core.batching import broadcast_lanes, even_split, run_kernel
from .._core.factor import (
    first_largest,
    in_lanes,
    pick_column,
    place,
    place_the_rest,
    set_row,
    take_rows,
    unplaced,
)
from .._core.host import host_rule, is_traced
from .._core.inputs import (
    as_array,
    as_rank,
    blank_where,
    cast,
    check_finite,
    check_width,
    cutoff_for,
    out_of_range,
    working_dtype,
)
from .._core.rank import Pivoted, as_floor, decide, prefer_earlier, reveal
from .._core.span import Span, cholesky_of, differentiable_cholesky, differentiable_span, span_of
from .._core.truncate import Axes, leading_part, principal_axes, truncated

_CPU_CHUNK_ELEMENTS = 2**11
_PANEL_ROWS = 32


class Covariance(NamedTuple):
    """An analysed covariance. `floor` is the spread it could hide in each variable."""

    factor: Array
    span: Span
    floor: Array


class _Revealed(NamedTuple):
    pivoted: Pivoted
    scale: Array
    floor: Array
    rounding: Array | float
    failed: Array


@host_rule
def analyse_cov(name: str, value: Any, rank: Any = None) -> Covariance:
    """Analyse a `(p, p)` covariance, cut to its `rank` largest eigenvalues if given."""
    cov = as_array(name, value)
    if cov.ndim != 2 or not 0 < cov.shape[0] == cov.shape[1]:
        raise ValueError(
            f"{name} has shape {cov.shape}, but must be (p, p); use jax.vmap for a batch"
        )
    check_width(name, len(cov))
    check_finite(name, cov)
    result = _analyse(cov, as_rank(rank, len(cov)), False, cutoff_for(cov), working_dtype(cov))
    if isinstance(cov, np.ndarray) and not is_traced(result.floor) and np.isnan(result.floor[0]):
        raise ValueError(_explain_failure(name, cov))
    return result


@host_rule
def analyse_factor(name: str, value: Any, rank: Any = None) -> Covariance:
    """Analyse the covariance `F F'` of a `(p, k)` factor."""
    factor = as_array(name, value)
    if factor.ndim != 2 or len(factor) == 0:
        raise ValueError(
            f"{name} has shape {factor.shape}, but must be (p, k); use jax.vmap for a batch"
        )
    check_width(name, len(factor))
    check_finite(name, factor)
    rank = as_rank(rank, len(factor))
    return _analyse(factor, rank, True, cutoff_for(factor), working_dtype(factor))


@jax.jit
def cov_of_factor(factor: Array) -> Array:
    """`F F'` for a factor with any leading batch axes."""
    return jnp.vectorize(lambda f: gram(f.T), signature="(p,k)->(p,p)")(factor)


def _explain_failure(name: str, cov: np.ndarray) -> str:
    scale = np.sqrt(np.abs(np.diagonal(cov)).astype(float))
    scale[scale == 0] = scale.max() or 1
    correlation = cov / scale[:, None] / scale[None]
    skew = np.abs(correlation - correlation.T)
    lowest = np.linalg.eigvalsh(correlation / 2 + correlation.T / 2)[0]
    if skew.max() > math.sqrt(cutoff_for(cov)):
        i, j = np.unravel_index(np.argmax(skew), skew.shape)
        return f"{name} is not symmetric: [{i}, {j}] is {cov[i, j]} and [{j}, {i}] is {cov[j, i]}"
    return (
        f"{name} is not positive semidefinite: on the correlation scale it has the "
        f"eigenvalue {lowest:.3g}"
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _analyse(
    matrix: Array, rank: Array | None, is_factor: bool, cutoff: float, dtype: np.dtype
) -> Covariance:
    matrix = cast(matrix, dtype)

    def kernel(*args: Any) -> tuple[Any, ...]:
        matrix, rank = broadcast_lanes(jax.tree.map(in_lanes, args))
        found = (_reveal_factor if is_factor else _reveal_cov)(matrix, cutoff)
        kept, axes = found.pivoted, None
        if rank is not None:
            weight = found.floor / or_one(found.scale.max(0, keepdims=True))
            axes, rotation = principal_axes(kept.rows * weight[None])
            kept = truncated(kept, rotation, jnp.clip(rank, 0, kept.rank))
        span = span_of(kept, found.floor, found.rounding)
        is_cut = kept.rank < found.pivoted.rank
        cholesky = cholesky_of(kept, found.floor)
        return span, cholesky, axes, is_cut, found.scale, found.floor, found.failed

    chunk = max(_CPU_CHUNK_ELEMENTS // max(matrix.size, 1), 2)
    span, cholesky, axes, is_cut, scale, floor, failed = run_kernel(
        kernel, matrix, rank, cpu_chunk=chunk
    )
    largest, scale = or_one(scale.max()), or_one(scale)
    scaled = jnp.where(failed, 0, matrix) / scale[:, None]
    carrier = gram(scaled.T) if is_factor else symmetric(scaled / scale[None])
    if axes is not None:
        carrier = jnp.where(is_cut, _cut(carrier, scale / largest, axes, span.rank), carrier)
    if is_factor and rank is None:
        factor = matrix
    else:
        factor = differentiable_cholesky(cholesky, carrier, scale).factor
    result = Covariance(factor, differentiable_span(span, carrier, scale), floor)
    return blank_where(failed | out_of_range(rank, np.iinfo(np.int32).max), result)


def _cut(correlation: Array, scale: Array, axes: Axes, rank: Array) -> Array:
    kept = leading_part(correlation * scale[:, None] * scale[None], axes, rank)
    return kept / scale[:, None] / scale[None]


def _reveal_factor(factor: Array, cutoff: float) -> _Revealed:
    failed = ~jnp.isfinite(factor).all(0).all(0)
    rows = jnp.where(failed[None, None], 0, transpose(factor))
    rows = pad_to(rows, max(len(rows), 1))
    scale = norm(rows)
    floor = as_floor(cutoff * scale)
    return _Revealed(reveal(rows / floor[None], len(rows))[0], scale, floor, 1.0, failed)


def _reveal_cov(cov: Array, cutoff: float) -> _Revealed:
    # A variance below `hidden` is rounding; an error beyond `wrong` clearly is not.
    hidden, wrong = cutoff, math.sqrt(cutoff)
    variance = diagonal(cov)
    scale = jnp.sqrt(jnp.maximum(variance, 0))
    # A variable without variance has no scale; what it holds must be the others' rounding.
    fallback = as_floor(scale.max(0, keepdims=True) * math.sqrt(hidden / wrong))
    divisor = jnp.where(variance > 0, scale, fallback)
    correlation = cov / divisor[:, None] / divisor[None]

    present = variance > 0
    usable = present[:, None] & present[None] & (jnp.abs(correlation) < 2)
    rows, position = _pivoted_cholesky(symmetric(jnp.where(usable, correlation, 0)) / hidden)
    failed = ~(jnp.abs(correlation - hidden * gram(rows)) <= wrong).all(0).all(0)
    pivoted, spectrum = decide(rows, position, jnp.where(failed, 0, jnp.int32(len(cov))))
    scale = jnp.where(failed[None], 0, scale)
    # The factor's rounding is the matrix's, divided by the smallest pivot.
    rounding = 1 / jnp.where(spectrum > 1, spectrum, jnp.inf).min(0, keepdims=True)
    return _Revealed(pivoted, scale, as_floor(math.sqrt(hidden) * scale), rounding, failed)


def _pivoted_cholesky(a: Array) -> tuple[Array, Array]:
    """Rows and places, stopping where the remaining variances are at most 1."""
    side, preference = len(a), prefer_earlier(len(a), a.dtype)
    # Steps look back over one panel; between panels, one product updates the whole matrix.
    panels, height = even_split(side, _PANEL_ROWS)

    def panel_from(first: Array, a: Array, remaining: Array, position: Array) -> tuple[Array, ...]:
        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            index, remaining, rows, position = state
            column = first_largest(jnp.where(remaining > 1, remaining * preference, 0))
            variance = pick_column(remaining[None], column)
            active = variance > 1
            pivot = jnp.sqrt(jnp.where(active, variance, 0))
            explained = reduce_each([pick_column(rows, column)[:, None] * rows], jnp.add)[0]
            row = (take_rows(a, column[None])[0] - explained) / or_one(pivot)
            row = jnp.where(active & (position < 0), row, 0)
            position = jnp.where(active, place(position, column, first + index), position)
            remaining = jnp.where(position < 0, remaining - row * row, 0)
            return index + 1, remaining, set_row(rows, index, row), position

        start = (jnp.int32(0), remaining, jnp.zeros_like(a[:height]), position)
        return lax.while_loop(lambda s: (s[0] < height) & (s[1] > 1).any(), step, start)[1:]

    def add_panel(state: tuple[Array, ...]) -> tuple[Array, ...]:
        first, remaining, a, rows, position = state
        remaining, panel, position = panel_from(first, a, remaining, position)
        rows = lax.dynamic_update_slice_in_dim(rows, panel, first, 0)
        return first + height, remaining, a - product(transpose(panel), panel), rows, position

    if panels == 1:
        _, rows, position = panel_from(jnp.int32(0), a, diagonal(a), unplaced(a[0]))
    else:
        empty = jnp.zeros_like(a, shape=(panels * height, *a.shape[1:]))
        start = (jnp.int32(0), diagonal(a), a, empty, unplaced(a[0]))
        *_, rows, position = lax.while_loop(
            lambda s: (s[0] < side) & (s[1] > 1).any(), add_panel, start
        )
    return rows[:side], place_the_rest(position)
