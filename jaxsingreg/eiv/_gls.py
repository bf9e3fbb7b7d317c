"""GLS solutions named by a subspace: relations, noise directions or signal directions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._core.arithmetic import finite_or_zero, norm, or_one, product
from .._core.host import host_rule
from .._core.inputs import Data, as_array, cast, check_finite, cutoff_for
from .._core.span import Span
from ._decomposition import Decomposition, Whitened, decompose
from ._inputs import as_corank, as_mask
from ._root import Root, on_support, outer_gram, root_of, row_space
from ._status import Status, first_flag


@host_rule
def kalman_gls(cov: Any, relations: Any) -> Decomposition:
    """Kalman's generalised least squares: the least noise that lets given relations hold.

    The noise is `Σ A' (A Σ A')⁺ A Σ`. It depends on the span of the rows of `A` alone.

    Parameters
    ----------
    cov
        The covariance `Σ`, `(n, n)`. It may be singular.
    relations
        The independent rows `A`, `(q, n)` with `0 < q < n`, or one row `(n,)`. An `(n, n)`
        array may be padded with zero rows, as a result's `relations` are.

    Examples
    --------
    >>> from jaxsingreg import eiv
    >>> print(eiv.kalman_gls([[2, 1, 1], [1, 2, 1], [1, 1, 2]], [1, -1, 0]).noise.round(9) + 0)
    [[ 0.5 -0.5  0. ]
     [-0.5  0.5  0. ]
     [ 0.   0.   0. ]]

    References
    ----------
    Tatikonda, *Identification of linear systems in noisy data*, MIT, 1993, chapter 4.
    """
    return _from_rows(cov, "relations", relations, is_direction=False, is_noise=False)


@host_rule
def from_noise_directions(cov: Any, directions: Any) -> Decomposition:
    """The GLS solution whose noise lies along given directions (Theorem 9).

    The noise is `C (C' Σ⁻¹ C)⁻¹ C'`. For a singular `Σ` it is the most noise that fits
    along those directions, which that formula with pseudo-inverses is not.

    Parameters
    ----------
    cov
        The covariance `Σ`, `(n, n)`.
    directions
        The independent rows of `C'`, `(q, n)` with `0 < q < n`.
    """
    return _from_rows(cov, "directions", directions, is_direction=True, is_noise=True)


@host_rule
def from_signal_directions(cov: Any, directions: Any) -> Decomposition:
    """The GLS solution whose signal lies along given directions, `(n - q, n)`.

    It is the `dual` of `from_noise_directions(cov, directions)`.
    """
    return _from_rows(cov, "directions", directions, is_direction=True, is_noise=False)


@host_rule
def ordinary(cov: Any, noisy: Any) -> Decomposition:
    """Ordinary least squares: regress the `noisy` variables on the others, which are exact.

    Parameters
    ----------
    cov
        The covariance, `(n, n)`. It may be singular.
    noisy
        From 1 to `n - 1` distinct indices. Their block of the noise is the residual
        covariance, and the rest of the noise is zero.
    """
    root = root_of(cov)
    return decompose(_from_mask(root, *as_mask("noisy", noisy, len(root.scale))))


@host_rule
def elementary(cov: Any, index: int | ArrayLike) -> Decomposition:
    """Elementary least squares: regress variable `index` on the others, which are exact.

    The relation is that row of `cov⁻¹`.
    """
    root = root_of(cov)
    return decompose(_from_mask(root, *as_mask("index", index, len(root.scale), ndim=0)))


def _from_rows(
    cov: Any, name: str, value: Any, is_direction: bool, is_noise: bool
) -> Decomposition:
    given = as_array(name, value)
    root = root_of(cov, given)
    size = len(root.scale)
    rows = given[None] if given.ndim == 1 else given
    if rows.ndim != 2 or rows.shape[1] != size:
        hint = "; these look transposed" if rows.ndim == 2 and len(rows) == size else ""
        raise ValueError(f"{name} has shape {given.shape}, but must be rows, (q, {size}){hint}")
    check_finite(name, rows)
    count = len(rows) if len(rows) != size else (rows != 0).any(1).sum()
    on_host = isinstance(rows, np.ndarray)
    if on_host or isinstance(count, int):
        count = as_corank(count, size, f"the number of {name}")
    cutoff = cutoff_for(rows)
    rows = (np.pad if on_host else jnp.pad)(rows, ((0, size - len(rows)), (0, 0)))
    if on_host and (rank := _host_rank(rows, cutoff)) < int(count):
        raise ValueError(f"{name} are linearly dependent: {count} rows have rank {rank}")
    count = count.astype(np.int32)
    return decompose(_from_span(root, rows, count, cutoff, is_direction, is_noise))


def _host_rank(rows: Data, cutoff: float) -> int:
    return int(np.asarray(host_rule(_span_of_rows)(rows, cutoff).rank))


@jax.jit
def _span_of_rows(rows: Array, cutoff: float) -> Span:
    """Neither the length of a row nor the units of a column change the rank."""
    rows = rows / lax.stop_gradient(or_one(norm(rows.T)))[:, None]
    return row_space(rows, or_one(norm(rows)), jnp.asarray(cutoff, rows.dtype), np.int32(len(rows)))


@jax.jit
def _from_span(
    root: Root, rows: Array, count: Array, cutoff: float, is_direction: bool, is_noise: bool
) -> Whitened:
    rows = cast(rows, root.scale.dtype)
    # An orthonormal basis on the correlation scale, where a rank can be judged.
    units = jnp.where(is_direction, 1 / root.scale, root.scale)
    span = _span_of_rows(finite_or_zero(rows) * units[None], cutoff)
    status = first_flag(
        (root.failed | ~jnp.isfinite(rows).all(), Status.INVALID),
        ((count < 1) | (count >= len(rows)), Status.OUT_OF_RANGE),
        (span.rank < count, Status.DEPENDENT),
    )
    return _from_basis(
        root, jnp.where(is_direction, span.relations, span.support.T), is_noise, status
    )


@jax.jit
def _from_mask(root: Root, noisy: Array, bad: Array) -> Whitened:
    status = first_flag((root.failed, Status.INVALID), (bad, Status.OUT_OF_RANGE))
    return _from_basis(root, jnp.diag((~noisy).astype(root.scale.dtype)), True, status)


def _from_basis(root: Root, basis: Array, noiseless: bool, status: Array) -> Whitened:
    """The solution in which some combinations of the variables hold no signal, or no noise.

    `basis` has orthonormal or zero rows on the correlation scale.
    """
    size = len(basis)
    whitened = product(basis, root.factor / root.scale[:, None])
    # Only a singular covariance can hide a combination, in a variance below its cutoff.
    cutoff = jnp.where(root.rank == size, root.cutoff, jnp.sqrt(root.cutoff))
    most = jnp.minimum((basis != 0).any(1).sum(dtype=jnp.int32), root.rank)
    span = row_space(whitened, jnp.ones_like(root.scale), cutoff, most)
    projector = outer_gram(span.support)
    return Whitened(
        root=root,
        projector=jnp.where(noiseless, on_support(root) - projector, projector),
        rank=jnp.where(noiseless, root.rank - span.rank, span.rank),
        tie_dimension=jnp.zeros_like(status),
        status=status,
    )
