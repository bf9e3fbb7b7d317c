"""GLS solutions that minimise a weighted noise: the D-norm and principal components."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._core.arithmetic import finite_or_zero, indices, or_one, product, symmetric
from .._core.host import host_rule, is_traced
from .._core.inputs import as_array, cast
from .._core.tangents import carried_by
from .._core.truncate import leading_projector
from ._decomposition import Decomposition, Whitened, decompose
from ._inputs import as_corank, as_mask, as_matrix, as_square
from ._root import Root, axes_of, identity_root, root_of, variance_rounding
from ._status import Status, first_flag


@host_rule
def weighted(cov: Any, weight: Any, corank: int | ArrayLike) -> Decomposition:
    """The solution with `corank` relations whose noise minimises `trace(D @ noise)`.

    It takes the lowest eigenvectors of `Σ^½ D Σ^½`, and also minimises the spectral D-norm.
    Eigenvalues that tie across the cut are reported in `tie_dimension` and `status`.

    Parameters
    ----------
    cov
        The covariance `Σ`, `(n, n)`. The exact relations of a singular one count first.
    weight
        The semidefinite `D`, `(n, n)`, or its diagonal `(n,)`. It holds inverse variances:
        a large entry makes a variable nearly exact, and zero leaves its noise free.
    corank
        The number of relations, from 1 to `n - 1`.

    References
    ----------
    Tatikonda, *Identification of linear systems in noisy data*, MIT, 1993, chapter 5.
    """
    weight = as_array("weight", weight)
    root = root_of(cov, weight)
    size = len(root.scale)
    weight = as_matrix(as_square("weight", weight, size, "like cov"))
    lowest = _lowest(as_corank(corank, size), size)
    return decompose(_cut(root, weight, root_of(weight, name="weight"), *lowest))


@host_rule
def principal(cov: Any, corank: int | ArrayLike, *, which: Any = None) -> Decomposition:
    """Principal components: the noise is `corank` eigenvalues of `cov`, with their vectors.

    The answer depends on the units of the variables, as if all were equally noisy.

    Parameters
    ----------
    cov
        The covariance, `(n, n)`. It may be singular.
    corank
        The number of relations, from 1 to `n - 1`.
    which
        `corank` indices into the ascending eigenvalues. By default the smallest.
    """
    root = root_of(cov)
    size = len(root.scale)
    corank = as_corank(corank, size)
    if which is None:
        chosen, bad = _lowest(corank, size)
    else:
        chosen, bad = as_mask("which", which, size)
        mismatch = chosen.sum(dtype=np.int32) != corank
        if not is_traced(mismatch) and mismatch:
            raise ValueError(f"which is {which}, but needs corank = {corank} indices")
        bad = bad | mismatch
    eye = np.eye(size, dtype=root.scale.dtype)
    return decompose(_cut(root, eye, identity_root(eye), chosen, bad))


def _lowest(corank: Any, size: int) -> tuple[Any, Any]:
    return corank > np.arange(size, dtype=np.int32), (corank < 1) | (corank >= size)


@jax.jit
def _cut(root: Root, weight: Array, weight_root: Root, chosen: Array, bad: Array) -> Whitened:
    """The solution whose noise is the `chosen` of the ascending eigenvectors of `F'DF`."""
    weight, weight_root = cast((finite_or_zero(weight), weight_root), root.scale.dtype)
    size, factor = len(weight), root.factor
    floor = root.cutoff * product(root.scale[None], jnp.abs(weight_root.factor))[0]
    sizes, directions = axes_of(product(factor.T, weight_root.factor), floor)
    largest = or_one(sizes[0])
    eigenvalues, loadings = jnp.square(sizes / largest), product(factor, directions) / largest

    used = indices(size, 1) < root.rank
    noisy, exact = chosen[::-1] & used, ~chosen[::-1] & used
    error = eigenvalues * variance_rounding(root, product(root.inverse, directions))
    error += variance_rounding(weight_root, loadings)
    tied = jnp.abs(eigenvalues[:, None] - eigenvalues[None]) <= error[:, None] + error[None]
    # Each tied pair across the cut is one way to turn the solution at no cost.
    tie_dimension = (tied & noisy[:, None] & exact[None]).sum(dtype=jnp.int32)

    order, rank = jnp.argsort(~noisy, stable=True), noisy.sum(dtype=jnp.int32)
    directions, loadings = directions[:, order], loadings[:, order]
    carrier = symmetric(product(loadings.T, product(weight, loadings)))
    aligned = leading_projector(carried_by(jnp.diag(eigenvalues[order]), carrier), rank)
    status = first_flag(
        (root.failed | weight_root.failed, Status.INVALID),
        (bad, Status.OUT_OF_RANGE),
        (tie_dimension > 0, Status.NOT_UNIQUE),
    )
    projector = product(directions, product(aligned, directions.T))
    return Whitened(root, projector, rank, tie_dimension, status)
