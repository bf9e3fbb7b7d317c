"""Certified bounds on the largest corank of `Σ - diag(d)`, in lanes.

Variables are scaled so that `K = Σ⁻¹` has a unit diagonal, which removes their units. The
corank of a candidate `d` is the number of eigenvalues of `diag(d) K` within `tol` of 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import diagonal, finite_or_zero, gram, indices, or_one, transpose
from .._core.batching import choose
from .._core.factor import batch_first, first_largest, in_lanes, loop, pick_column, row_at
from .._core.rank import default_cutoff
from ._min_trace import embed, inverse_factor, maximise

# The shifts δ in the weights diag(((1 + δ) Σ - diag(d))⁻¹) of the later solves.
_SHIFTS = (0.3, 0.1, 0.03, 0.01, 0.003)
# The solver's gap as a share of `tol`, and in eps the least that it reaches without stalling.
_GAP = 1e-3
_LEAST_GAP = 100
# Minors cost n⁴, and with more variables the solver finds a low rank unaided.
_MINOR_SIZES = range(5, 25)


class Candidate(NamedTuple):
    """Feasible noise variances, their corank, and whitened relations in the last columns."""

    noise: Array
    corank: Array
    vectors: Array


class Bounds(NamedTuple):
    best: Candidate
    upper: Array
    guttman: Array
    dual: Array
    dual_value: Array
    signs: Array


def bound_corank(cov: Array, inverse: Array, tol: Array, rounding: Array) -> Bounds:
    """Bounds for `cov`, where `K = inverse inverse'` has entries that err by `rounding`."""
    size, precision = len(cov), gram(transpose(inverse))
    signs = jnp.where(precision[0] < 0, -1, jnp.ones_like(precision[0]))
    signed = precision * signs[:, None] * signs[None]
    positive = signed.min(0).min(0) > rounding

    # No variance can exceed 1, so no candidate has more eigenvalues near 1 than K has above.
    spectrum, _ = _eigh(precision)
    threshold = (1 - tol) / (1 + rounding)
    guttman = (spectrum >= threshold[None]).sum(0, jnp.int32)
    start = jnp.broadcast_to(0.5 / spectrum[-1:], spectrum.shape)
    shifts = jnp.asarray(_SHIFTS + _SHIFTS[-1:], cov.dtype)
    gap = jnp.maximum(_GAP * tol, _LEAST_GAP * jnp.finfo(cov.dtype).eps)

    def still_open(bounds: Bounds) -> Array:
        return bounds.best.corank < bounds.upper

    def stage(state: tuple[Array, Array, Bounds]) -> tuple[Array, Array, Bounds]:
        index, weights, bounds = state
        is_first = index == 0
        active = is_first | still_open(bounds)
        noise, dual = maximise(cov, weights, start, gap, active)
        found = _read(noise, inverse, tol)
        # For three variables the closed form is as good, and exact.
        wins_ties = is_first & (positive | (size > 3))
        better = active & (found.corank + wins_ties.astype(jnp.int32) > bounds.best.corank)
        best = choose(better | (is_first & positive), found, bounds.best)

        # Any Y ≽ 0 with a diagonal of at least 1 has corank ≤ trace(ΣY).
        dual += embed(jnp.maximum(1 - diagonal(dual), 0))
        dual = jnp.where(is_first, dual, bounds.dual)
        value = (cov * dual).sum(0).sum(0)
        upper = jnp.floor(jnp.fmin(value / threshold, size)).astype(jnp.int32)
        upper = jnp.minimum(upper, bounds.upper)

        factor = inverse_factor((1 + row_at(shifts, index)) * cov - embed(noise))
        weights = jnp.square(factor).sum(0)
        bounds = bounds._replace(best=best, upper=upper, dual=dual, dual_value=value)
        return index + 1, weights / weights.mean(0, keepdims=True), bounds

    def unfinished(state: tuple[Array, Array, Bounds]) -> Array:
        return (state[0] == 0) | ((state[0] <= len(_SHIFTS)) & still_open(state[2]).any())

    # Multiplying by the spectrum's sign keeps two LAPACK calls from running at once.
    closed_form = _read(_two_relations(signed, tol) * jnp.sign(start), inverse, tol)
    if size in _MINOR_SIZES:
        after = jnp.minimum(closed_form.corank, 1).astype(cov.dtype)[None]
        other = _read(_from_minors(cov) * after, inverse, tol)
        closed_form = choose(other.corank > closed_form.corank, other, closed_form)
    bounds = Bounds(
        best=closed_form,
        upper=jnp.where(positive, 1, guttman),
        guttman=guttman,
        dual=jnp.zeros_like(cov),
        dual_value=jnp.zeros_like(tol),
        signs=jnp.where(positive[None], signs, 0).astype(jnp.int32),
    )
    _, _, bounds = lax.while_loop(unfinished, stage, (jnp.int32(0), jnp.ones_like(start), bounds))
    # The sign test is exact, and overrules a second eigenvalue that is merely near 1.
    corank = jnp.minimum(bounds.best.corank, bounds.upper)
    return bounds._replace(best=bounds.best._replace(corank=corank))


def _eigh(a: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(batch_first(finite_or_zero(a)))
    return in_lanes(values), in_lanes(vectors)


def _read(noise: Array, inverse: Array, tol: Array) -> Candidate:
    """Scale variances to the boundary of the feasible set, and count their relations."""
    values, vectors = _eigh(gram(jnp.sqrt(noise)[:, None] * inverse))
    largest = or_one(values[-1:])
    corank = (values / largest >= (1 - tol)[None]).sum(0, jnp.int32)
    return Candidate(noise / largest, corank, vectors)


def _from_minors(cov: Array) -> Array:
    """The variances of an exact factor model whose rank is under half the variables.

    Split the others in two. Then the block with rows `(i, one half)` and columns `(i, the
    other)` holds noise only in its corner, which is what elimination leaves there.
    """
    size, lanes = cov.shape[1:]
    others = np.array([np.delete(np.arange(size), i) for i in range(size)]).T
    rows, columns = (np.vstack([np.arange(size), others[half::2]]) for half in (0, 1))
    blocks = cov[rows[:, None], columns[None]].reshape(len(rows), len(columns), size * lanes)
    inner = (indices(len(rows), 3) > 0) & (indices(len(columns), 3, 1) > 0)
    rounding = default_cutoff(cov.dtype) * jnp.abs(blocks).max(0).max(0)

    def eliminate(_: Array, a: Array) -> Array:
        _, i, j = _smallest_entry(jnp.where(inner, -jnp.abs(a), 1))
        row = pick_column(transpose(a), i)
        pivot = pick_column(row[None], j)
        ratio = jnp.where(jnp.abs(pivot) > rounding[None], row / pivot, 0)
        return a - pick_column(a, j)[:, None] * ratio[None]

    return jnp.maximum(loop(len(columns) - 1, eliminate, blocks)[0, 0].reshape(size, lanes), 0)


def _smallest_entry(a: Array) -> tuple[Array, Array, Array]:
    row = first_largest(-a.min(1))
    return a.min(0).min(0), row, first_largest(-pick_column(transpose(a), row))


def _two_relations(signed: Array, tol: Array) -> Array:
    """Variances of corank 2 when the sign test fails, from a `K` with no negative in row 0.

    A zero `K_ij` allows all the noise in `i` and `j`. A negative one makes `(0, i, j)` a
    triple with a negative product, for which `1 / d_i = 1 - K_ij K_ik / K_jk`.
    """
    place = indices(len(signed), 2)
    nearest, i, j = _smallest_entry(jnp.abs(signed))
    pair = ((place == i[None]) | (place == j[None])).astype(signed.dtype)

    k_ij, i, j = _smallest_entry(signed)
    k_0i, k_0j = pick_column(signed[:1], i), pick_column(signed[:1], j)
    is_triple = ((k_ij < 0) & (nearest > tol / 4))[None]
    triple = jnp.zeros_like(pair)
    for index, a, b, opposite in (
        (0, k_0i, k_0j, k_ij[None]),
        (i[None], k_0i, k_ij[None], k_0j),
        (j[None], k_0j, k_ij[None], k_0i),
    ):
        triple = jnp.where(place == index, opposite / (opposite - a * b), triple)
    return jnp.where(is_triple, triple, pair)
