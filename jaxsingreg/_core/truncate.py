"""Keep the leading directions of a covariance, and differentiate that choice."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .arithmetic import indices, keep_leading, or_one, pad_to, product, transpose
from .factor import batch_first, in_lanes
from .rank import Pivoted, reveal
from .tangents import carried_by, with_rule


class Axes(NamedTuple):
    """The principal axes of a covariance: their lengths, and a square of columns."""

    sizes: Array
    directions: Array


def principal_axes(rows: Array) -> tuple[Axes, Array]:
    """The axes of `rows' rows`, and the rotation that aligns the rows. In lanes."""
    left, sizes, right = map(in_lanes, jnp.linalg.svd(batch_first(rows)))
    return Axes(pad_to(sizes, rows.shape[1]), transpose(right)), transpose(left)


def truncated(pivoted: Pivoted, rotation: Array, rank: Array) -> Pivoted:
    """The first `rank` of the rotated rows. Each column keeps its relative accuracy."""
    rotated = keep_leading(product(rotation, pivoted.rows), rank)
    return reveal(jnp.where((rank < pivoted.rank)[None, None], rotated, pivoted.rows), rank)[0]


def _on_axes(cov: Array, axes: Axes) -> Array:
    """The carrier `cov` in the frozen axes, where its value is exactly diagonal."""
    rotated = product(axes.directions.T, product(cov, axes.directions))
    return carried_by(jnp.diag(axes.sizes**2), rotated)


def leading_part(cov: Array, axes: Axes, rank: Array) -> Array:
    """A carrier for the part of the carrier `cov` along its first `rank` axes."""
    aligned = _on_axes(cov, axes)
    rest = jnp.eye(len(cov), dtype=cov.dtype) - leading_projector(aligned, rank)
    # Subtracting the small part loses less than projecting onto the large one.
    kept = aligned - product(rest, product(aligned, rest))
    return product(axes.directions, product(kept, axes.directions.T))


def leading_projector(aligned: Array, rank: Array) -> Array:
    """The projector on the first `rank` eigenvectors of a matrix diagonal in value.

    Only gaps across the cut enter its derivatives, so ties on one side are harmless.
    """
    kept = indices(len(aligned), 1) < rank
    value = jnp.diag(kept.astype(aligned.dtype))
    return with_rule(_projector_tangent, (value, aligned), aligned, kept)[0]


def _projector_tangent(
    value: tuple[Array, Array], d_matrix: Array, kept: Array
) -> tuple[Array, Array]:
    # Differentiating ΠC = CΠ gives ZC - CZ = (I - Π) dC Π for the block Z = (I - Π) dΠ Π.
    # At the point that is a division by gaps; custom_linear_solve gives the higher orders.
    projector, matrix = value
    eigenvalues = lax.stop_gradient(jnp.diagonal(matrix))
    gap = eigenvalues[None] - eigenvalues[:, None]
    across = ~kept[:, None] & kept[None]
    inverse_gap = jnp.where(across, jnp.where(gap == 0, 0, 1 / jnp.where(gap == 0, 1, gap)), 1)

    def block(a: Array) -> Array:
        a = product(a, projector)
        return a - product(projector, a)

    def operator(z: Array) -> Array:
        inside = block(z)
        return block(product(inside, matrix) - product(matrix, inside)) + z - inside

    turn = lax.custom_linear_solve(
        operator, block(d_matrix), lambda _, right: right * inverse_gap, symmetric=True
    )
    return turn + turn.T, d_matrix


def differentiable_sizes(cov: Array, axes: Axes) -> Array:
    """`axes.sizes` as a function of the carrier `cov`. Tied axes do not turn."""

    def tangent(axes: Axes, d_cov: Array) -> Axes:
        sizes, directions = axes
        change = product(directions.T, product(d_cov, directions))
        gap = sizes[None] ** 2 - sizes[:, None] ** 2
        tied = jnp.abs(gap) <= jnp.finfo(gap.dtype).eps ** 0.5 * sizes[None] * sizes[:, None]
        turn = jnp.where(tied, 0, change / jnp.where(tied, 1, gap))
        d_sizes = jnp.where(sizes > 0, jnp.diagonal(change) / (2 * or_one(sizes)), 0)
        return Axes(d_sizes, product(directions, turn))

    return with_rule(tangent, axes, cov).sizes
