"""The one GLS construction: every closed-form scheme ends here."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import norm, product
from .._core.host import host_rule
from .._core.inputs import (
    as_columns,
    as_flag,
    as_vector,
    blank_where,
    cast,
    check_finite,
    working_dtype,
)
from .._core.results import check_single, describe
from .._core.tangents import carried_by
from ._root import Root, on_support, outer_gram, row_space
from ._status import Checked, Status


class Whitened(eqx.Module):
    """A GLS solution as the orthogonal projector on the noise, in `root`'s coordinates."""

    root: Root
    projector: Array
    rank: Array
    tie_dimension: Array
    status: Array

    @property
    def failed(self) -> Array:
        """Whether the input was bad. A tie still leaves a solution."""
        return (self.status != 0) & (self.status != int(Status.NOT_UNIQUE))


class Decomposition(Checked):
    """A GLS solution: `cov = signal + noise`, with noise of the least rank for its relations.

    Under `jax.vmap` every field gains the batch axes in front.

    Attributes
    ----------
    signal, noise
        The two covariances.
    relations
        Orthonormal rows `a` with `a @ signal = 0`. Rows past `corank` are zero.
    corank
        The number of relations. It includes those that a singular `cov` holds exactly.
    noise_rank
        The rank of `noise`: `corank` less the exact relations.
    projector
        `noise @ pinv(cov)`, which takes a centred sample to its noise. It is idempotent
        but seldom symmetric.
    tie_dimension
        The dimension of the set of equally good solutions, `k (m - k)` when the cut takes
        `k` of `m` equal eigenvalues. If it is positive this is one of them, flagged
        `NOT_UNIQUE`.
    status
        Flags of `Status`. Any but `NOT_UNIQUE` makes the matrices NaN.
    """

    signal: Float[Array, "*batch n n"]
    noise: Float[Array, "*batch n n"]
    relations: Float[Array, "*batch n n"]
    corank: Int[Array, "*batch"]
    noise_rank: Int[Array, "*batch"]
    projector: Float[Array, "*batch n n"]
    tie_dimension: Int[Array, "*batch"]
    _whitened: Whitened = eqx.field(repr=False)

    @property
    def unique(self) -> Bool[Array, "*batch"]:
        """Whether no other solution is as good."""
        return self.tie_dimension == 0

    @host_rule
    def split(
        self, data: Any, *, mean: Any = 0.0
    ) -> tuple[Float[Array, "T n"], Float[Array, "T n"]]:
        """Split each row into `(signal, noise)`, where `noise = (data - mean) @ projector.T`.

        Parameters
        ----------
        data
            Samples `(T, n)`.
        mean
            The point about which `cov` was taken, which stays in the signal. For data that
            went uncentred into `covariance`, pass `data.mean(0)`.
        """
        check_single(self, self.corank.ndim)
        size, rows = len(self.projector), as_columns("data", data)
        if rows.shape[1] != size:
            raise ValueError(f"data has shape {np.shape(data)}, but must be (T, {size})")
        check_finite("data", rows)
        arrays = (self.projector, rows, as_vector("mean", mean, size))
        return _split(*cast(arrays, working_dtype(self.projector, rows)))

    def __repr__(self) -> str:
        return describe(
            self, "corank", "noise_rank", "tie_dimension", "status", "relations", "signal", "noise"
        )


@jax.jit
def _split(projector: Array, rows: Array, mean: Array) -> tuple[Array, Array]:
    noise = product(rows - mean[None], projector.T)
    return rows - noise, noise


def part_factor(root: Root, projector: Array) -> Array:
    """A factor of the part of `Σ` that a whitened projector selects."""
    factor = product(root.factor, projector)
    # A variable that holds only rounding of this part holds none of it.
    present = norm(factor.T) > root.cutoff * root.scale
    return carried_by(jnp.where(present[:, None], factor, 0), factor)


@jax.jit
def decompose(whitened: Whitened) -> Decomposition:
    root, failed = whitened.root, whitened.failed
    noise = part_factor(root, whitened.projector)
    signal = part_factor(root, on_support(root) - whitened.projector)
    span = row_space(signal.T, root.scale, root.cutoff, root.rank - whitened.rank)
    matrices = {
        "signal": outer_gram(signal),
        "noise": outer_gram(noise),
        "relations": span.relations,
        "projector": product(noise, root.inverse.T),
    }
    return Decomposition(
        **blank_where(failed, matrices),
        corank=jnp.where(failed, 0, len(noise) - span.rank),
        noise_rank=jnp.where(failed, 0, whitened.rank),
        tie_dimension=jnp.where(failed, 0, whitened.tie_dimension),
        status=whitened.status,
        _whitened=whitened,
    )


def whitened_of(decomposition: Any) -> Whitened:
    if not isinstance(decomposition, Decomposition):
        raise TypeError(
            f"expected a Decomposition, not {type(decomposition).__name__}; "
            "kalman_gls(cov, relations) gives the one for any relations"
        )
    check_single(decomposition, decomposition.corank.ndim)
    return decomposition._whitened


@host_rule
def dual(decomposition: Decomposition) -> Decomposition:
    """The GLS solution in which signal and noise have changed places.

    If the noise is `C (C'KC)⁻¹ C'` for `K = cov⁻¹`, the signal is `D (D'KD)⁻¹ D'` for any
    `D` that completes `C` with `C'KD = 0`, so each is the other's noise.
    """
    return decompose(_swap(whitened_of(decomposition)))


@jax.jit
def _swap(whitened: Whitened) -> Whitened:
    root = whitened.root
    projector, rank = on_support(root) - whitened.projector, root.rank - whitened.rank
    return Whitened(root, projector, rank, whitened.tie_dimension, whitened.status)


@host_rule
def weight_for(decomposition: Decomposition, *, definite: bool = True) -> Float[Array, "n n"]:
    """A weight `D` for which `weighted(cov, D, corank)` returns this decomposition.

    Parameters
    ----------
    decomposition
        Any GLS solution.
    definite
        With `K = pinv(cov)`, return `K (noise + 2 signal) K`, or else the semidefinite
        `K signal K`. In general no diagonal weight will do.
    """
    return _weight(whitened_of(decomposition), float(as_flag("definite", definite)))


@jax.jit
def _weight(whitened: Whitened, everywhere: float) -> Array:
    root = whitened.root
    signal = product(root.inverse, on_support(root) - whitened.projector)
    weight = outer_gram(signal) + everywhere * outer_gram(root.inverse)
    return blank_where(whitened.failed, weight)
