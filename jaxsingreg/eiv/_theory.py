"""What holds for every scheme: bounds, a check of any decomposition, and three criteria."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import finite_or_zero, indices, product, symmetric
from .._core.host import host_rule, is_traced
from .._core.inputs import as_array, as_bounded, blank_where, cast
from .._core.results import describe
from .._core.truncate import differentiable_sizes
from .._distributions.normal import log_normaliser
from ._decomposition import Decomposition, Whitened, part_factor, whitened_of
from ._inputs import as_corank, as_matrix, as_size, as_square
from ._root import (
    Root,
    axes_of,
    on_support,
    outer_gram,
    root_of,
    row_space,
    tolerance,
    variance_rounding,
)


class NoiseBounds(eqx.Module):
    """The least and greatest `trace` and spectral `norm` that the noise can have."""

    trace: Float[Array, "*batch 2"]
    norm: Float[Array, "*batch 2"]

    def __repr__(self) -> str:
        return describe(self, "trace", "norm")


class Diagnosis(eqx.Module):
    """What a proposed noise covariance makes of `cov`.

    Attributes
    ----------
    valid
        Whether the noise is symmetric and both it and the signal are semidefinite.
    is_gls
        Whether it is also a GLS solution, so that a projector splits each sample.
    corank, noise_rank
        The number of relations in the signal, and the rank of the noise.
    eigenvalues
        Those of `noise @ pinv(cov)`, ascending. A valid decomposition has them in `[0, 1]`,
        with a 1 for each noisy relation, and a GLS solution has only 0 and 1.
    """

    valid: Bool[Array, "*batch"]
    is_gls: Bool[Array, "*batch"]
    corank: Int[Array, "*batch"]
    noise_rank: Int[Array, "*batch"]
    eigenvalues: Float[Array, "*batch n"]

    def __repr__(self) -> str:
        return describe(self, "valid", "is_gls", "corank", "noise_rank", "eigenvalues")


class Criteria(eqx.Module):
    """Three measures of a decomposition. None of them can choose the corank.

    Attributes
    ----------
    snr
        `trace(signal) / trace(noise)`.
    noise_norm
        The largest eigenvalue of the noise.
    log_likelihood
        The profile `-nobs/2 (noise_rank ln 2πe + ln pdet noise)`.
    """

    snr: Float[Array, "*batch"]
    noise_norm: Float[Array, "*batch"]
    log_likelihood: Float[Array, "*batch"]

    def __repr__(self) -> str:
        return describe(self, "snr", "noise_norm", "log_likelihood")


@host_rule
def noise_bounds(
    cov: Any, corank: int | ArrayLike, *, noise_rank: int | ArrayLike | None = None
) -> NoiseBounds:
    """Bounds on the noise of any decomposition with `corank` relations (Theorem 3).

    For ascending eigenvalues `λ` of `cov`, the trace lies between the sums of the `corank`
    smallest and the `noise_rank` largest, and the norm between `λ[corank - 1]` and `λ[-1]`.

    Parameters
    ----------
    cov
        The covariance, `(n, n)`.
    corank
        From 1 to `n - 1`.
    noise_rank
        From `corank`, as in a GLS solution, to the default `n`.
    """
    root = root_of(cov)
    size = len(root.scale)
    corank = as_corank(corank, size)
    least = 1 if is_traced(corank) else int(corank)
    rank = as_bounded("noise_rank", size if noise_rank is None else noise_rank, least, size)
    return _noise_bounds(_spectrum(root)[0], corank, rank)


@jax.jit
def _noise_bounds(eigenvalues: Array, corank: Array, rank: Array) -> NoiseBounds:
    size = len(eigenvalues)
    place = indices(size, 1)
    sums = [
        jnp.where(among, eigenvalues, 0).sum() for among in (place < corank, place >= size - rank)
    ]
    bounds = NoiseBounds(jnp.stack(sums), jnp.stack([eigenvalues[corank - 1], eigenvalues[-1]]))
    return blank_where((corank < 1) | (corank >= size) | (rank < corank) | (rank > size), bounds)


@host_rule
def corank_bound(cov: Any, noise_norm: ArrayLike) -> Int[Array, ""]:
    """The most relations that noise of this spectral norm allows (Theorem 4).

    It is the number of eigenvalues of `cov` up to `noise_norm`. Principal components attain
    it; the Frisch scheme and least squares may not. Bad input in JAX arrays gives -1.
    """
    return _corank_bound(*_spectrum(root_of(cov)), as_size("noise_norm", noise_norm))


@jax.jit
def _corank_bound(eigenvalues: Array, error: Array, noise_norm: Array) -> Array:
    noise_norm = cast(noise_norm, eigenvalues.dtype)
    count = (eigenvalues - error <= noise_norm).sum(dtype=jnp.int32)
    return jnp.where(jnp.isnan(eigenvalues[0]) | ~(noise_norm >= 0), -1, count)


@host_rule
def signal_bounds(cov: Any, noise_norm: ArrayLike) -> Float[Array, "n 2"]:
    """An interval for each ascending eigenvalue of the signal (Theorem 5).

    It runs from `max(λ - noise_norm, 0)` to `λ`, the same eigenvalue of `cov`.
    """
    return _signal_bounds(_spectrum(root_of(cov))[0], as_size("noise_norm", noise_norm))


@jax.jit
def _signal_bounds(eigenvalues: Array, noise_norm: Array) -> Array:
    noise_norm = cast(noise_norm, eigenvalues.dtype)
    bounds = jnp.stack([jnp.maximum(eigenvalues - noise_norm, 0), eigenvalues], axis=1)
    return blank_where(~(noise_norm >= 0), bounds)


@jax.jit
def _spectrum(root: Root) -> tuple[Array, Array]:
    """The ascending eigenvalues of `F F'`, and the rounding in each."""
    axes = axes_of(root.factor.T, root.cutoff * root.scale)
    eigenvalues = differentiable_sizes(outer_gram(root.factor.T), axes) ** 2
    error = eigenvalues * variance_rounding(root, product(root.inverse, axes.directions))
    return blank_where(root.failed, (eigenvalues[::-1], error[::-1]))


@host_rule
def check_decomposition(cov: Any, noise: Any, *, tol: float | Array | None = None) -> Diagnosis:
    """Check that `noise` and `cov - noise` are a decomposition, and of which kind.

    This applies Theorems 6 to 8, and does not depend on units.

    Parameters
    ----------
    cov
        The covariance, `(n, n)`. It may be singular.
    noise
        The proposed noise covariance, `(n, n)`, or its diagonal.
    tol
        How near to 0 or 1 an eigenvalue must be to count as that. By default 6e-8 in float64
        and 1e-3 in float32, or what rounding leaves in an ill-conditioned `cov`.
    """
    noise = as_array("noise", noise)
    root = root_of(cov, noise)
    noise = as_matrix(as_square("noise", noise, len(root.scale), "like cov"))
    return _diagnose(root, noise, tolerance(root, tol))


@jax.jit
def _diagnose(root: Root, noise: Array, tol: Array) -> Diagnosis:
    noise = cast(noise, root.scale.dtype)
    failed, noise = root.failed | ~jnp.isfinite(noise).all(), finite_or_zero(noise)
    whitened = symmetric(product(root.inverse.T, product(noise, root.inverse)))
    eigenvalues = jnp.linalg.eigvalsh(finite_or_zero(whitened))
    # Whitening loses a skew part and whatever lies off the support of cov.
    lost = noise - product(root.factor, product(whitened, root.factor.T))
    valid = ~failed & (jnp.abs(lost) / root.scale[:, None] / root.scale[None] <= tol).all()
    valid &= (eigenvalues[0] >= -tol) & (eigenvalues[-1] <= 1 + tol)
    ones = (jnp.abs(eigenvalues - 1) <= tol).sum(dtype=jnp.int32)
    rank = (jnp.abs(eigenvalues) > tol).sum(dtype=jnp.int32)
    return Diagnosis(
        valid=valid,
        is_gls=valid & (ones == rank),
        corank=jnp.where(failed, 0, len(noise) - root.rank + ones),
        noise_rank=jnp.where(failed, 0, rank),
        eigenvalues=blank_where(failed, eigenvalues),
    )


@host_rule
def criteria(decomposition: Decomposition, nobs: ArrayLike = 1) -> Criteria:
    """The signal-to-noise ratio, the norm of the noise and the likelihood (chapter 6).

    At a fixed corank `principal` is best by all three. The first two always favour one
    relation, and the corank that the likelihood favours changes with the units.

    Parameters
    ----------
    decomposition
        A GLS solution.
    nobs
        The number of samples. By default the likelihood is that of one.
    """
    return _criteria(whitened_of(decomposition), as_size("nobs", nobs))


@jax.jit
def _criteria(whitened: Whitened, nobs: Array) -> Criteria:
    root, nobs = whitened.root, cast(nobs, whitened.projector.dtype)
    noise = part_factor(root, whitened.projector)
    signal = part_factor(root, on_support(root) - whitened.projector)
    span = row_space(noise.T, root.scale, root.cutoff, whitened.rank)
    per_row = span.rank.astype(nobs.dtype) + log_normaliser(span)
    result = Criteria(
        snr=jnp.square(signal).sum() / jnp.square(noise).sum(),
        noise_norm=_spectrum(root._replace(factor=noise))[0][-1],
        log_likelihood=-nobs / 2 * per_row,
    )
    return blank_where(whitened.failed | ~(nobs >= 0), result)
