"""The normal distribution on the support of its covariance."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .._core.arithmetic import finite_or_zero, norm, product
from .._core.batching import map_in_pieces, slice_rows
from .._core.host import host_rule
from .._core.inputs import Data, as_array, cast, check_finite, cutoff_for, working_dtype
from .._core.results import check_single, describe
from .._core.span import Span, excess_off_support
from .covariance import Covariance, analyse_cov, analyse_factor, cov_of_factor
from .distances import FLOORS_ALLOWED, distances, piece_rows, unless_plain

LOG_2PI = math.log(2 * math.pi)


class SingularNormal(eqx.Module):
    """`N(mean, cov)`, with its density on the affine subspace where it lives.

    There the density is `exp(-d' cov⁺ d / 2) / sqrt((2π)^rank pdet cov)` for
    `d = z - mean`, and elsewhere it is zero (Kuntz and Rawlings, Proposition 5).

    Parameters
    ----------
    mean
        `(p,)` or a scalar; or `(..., p)` for many means that share the covariance.
    cov
        `(p, p)`, symmetric and positive semidefinite. Its rank is judged on the
        correlation scale. A covariance hides spreads below `sqrt(eps)` of its own, so
        prefer `from_factor` if you have a factor.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> normal = jsr.SingularNormal([0, 0], [[1, 1], [1, 1]])
    >>> print(normal.log_prob([[1, 1], [1, 0]]))
    [-1.76551212        -inf]
    """

    mean: Float[Array, "*batch p"]
    _covariance: Covariance

    def __init__(self, mean: Any, cov: Any) -> None:
        self.mean, self._covariance = _parameters(mean, cov, is_factor=False)

    @classmethod
    def from_factor(cls, mean: Any, factor: Any) -> "SingularNormal":
        """The distribution of `mean + factor @ e` for standard normal `e`.

        `factor` is `(p, k)` for any `k`, and need not have full rank.
        """
        return cls._assemble(*_parameters(mean, factor, is_factor=True))

    @classmethod
    def _assemble(cls, mean: Array, covariance: Covariance) -> "SingularNormal":
        self = object.__new__(cls)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "_covariance", covariance)
        return self

    @property
    def rank(self) -> Int[Array, "*batch"]:
        """The dimension of the support."""
        return self._covariance.span.rank

    @property
    def factor(self) -> Float[Array, "*batch p k"]:
        """`F` with `cov = F F'`."""
        return self._covariance.factor

    @property
    @host_rule
    def cov(self) -> Float[Array, "*batch p p"]:
        """The covariance, `factor @ factor.T`."""
        return cov_of_factor(self.factor)

    @host_rule
    def entropy(self) -> Float[Array, "*batch"]:
        """The differential entropy on the support, `(rank ln 2πe + ln pdet cov) / 2`."""
        return _entropy(self._covariance.span)

    @host_rule
    def log_prob(self, z: Any) -> Float[Array, "..."]:
        """The log density at each `(..., p)` point, and `-inf` off the support."""
        z = _points(self, z)
        cutoff = max(cutoff_for(z), cutoff_for(self.mean))
        return _log_prob(self, z, cutoff, _dtype(self, z))

    @host_rule
    def distance(self, z: Any) -> Float[Array, "..."]:
        """The Euclidean distance from each `(..., p)` point to the support."""
        z = _points(self, z)
        return _distance(self, z, _dtype(self, z))

    @host_rule
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Float[Array, "... p"]:
        """Draws of shape `shape + mean.shape`, differentiable in the parameters."""
        check_single(self, self.rank.ndim)
        return _sample(self, key, as_shape(shape), _dtype(self))

    def __repr__(self) -> str:
        return describe(self, "rank", "mean", "factor")


# Not methods: equinox takes longer to bind one than a small call takes to run.
def _dtype(normal: SingularNormal, *others: Data) -> np.dtype:
    return working_dtype(normal.mean, normal._covariance.factor, *others)


def _points(normal: SingularNormal, z: Any) -> Data:
    check_single(normal, normal._covariance.span.rank.ndim)
    z = as_points(z, normal.mean.shape[-1:])
    np.broadcast_shapes(z.shape, normal.mean.shape)
    return z


def as_points(value: Any, event: tuple[int, ...]) -> Data:
    z = as_array("z", value)
    if z.shape[-len(event) :] != event:
        raise ValueError(f"z has shape {z.shape}, but must end in {event}")
    check_finite("z", z)
    return z


def as_shape(shape: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(shape)


@host_rule
def _parameters(mean: Any, matrix: Any, is_factor: bool) -> tuple[Any, Covariance]:
    covariance = analyse_factor("factor", matrix) if is_factor else analyse_cov("cov", matrix)
    vector, side = as_array("mean", mean), len(covariance.factor)
    if vector.shape[-1:] not in ((), (side,)):
        raise ValueError(f"mean has shape {vector.shape}, but must be a scalar or end in {side}")
    check_finite("mean", vector)
    vector = vector if vector.ndim else vector.reshape(1).repeat(side)
    if isinstance(mean, int | float):
        vector = vector.astype(covariance.factor.dtype)
    return vector.copy() if isinstance(vector, np.ndarray) else vector, covariance


def log_normaliser(span: Span) -> Array:
    """`ln((2π)^rank pdet cov)`."""
    return span.rank.astype(span.logpdet.dtype) * LOG_2PI + span.logpdet


def hidden_spread(covariance: Covariance, mean_square: Array) -> Array:
    """What the covariance cannot resolve, for points this many variances from the mean."""
    return FLOORS_ALLOWED * covariance.floor[None] * jnp.sqrt(jnp.maximum(mean_square, 1))


def on_support_or_zero(value: Array, off: Array, failed: Array) -> Array:
    """A log density: `value`, `-inf` where `off`, and NaN where `failed`."""
    return jnp.where(failed, jnp.nan, jnp.where(off, -jnp.inf, value))


def _as_rows(z: Array, mean: Array) -> tuple[Array, Array, tuple[int, ...]]:
    z, mean = jnp.broadcast_arrays(z, mean)
    return z.reshape(-1, z.shape[-1]), mean.reshape(-1, z.shape[-1]), z.shape[:-1]


@jax.jit
def _entropy(span: Span) -> Array:
    return (log_normaliser(span) + span.rank.astype(span.logpdet.dtype)) / 2


@functools.partial(jax.jit, static_argnums=(2, 3))
def _log_prob(normal: SingularNormal, z: Array, cutoff: float, dtype: np.dtype) -> Array:
    normal, z = cast((normal, z), dtype)
    points, mean, shape = _as_rows(z, normal.mean)
    if len(points) == 0:
        return jnp.zeros(shape, dtype)
    invalid = jnp.isnan(normal._covariance.span.logpdet)
    covariance = finite_or_zero(normal._covariance)
    span = covariance.span
    if normal.mean.ndim == 1:
        invalid |= ~jnp.isfinite(normal.mean).all()
        mean = finite_or_zero(normal.mean)[None]
        squares, outside = distances(covariance, lambda rows, c: rows[0] - c, [points], mean)
    else:
        squares, outside = distances(covariance, lambda rows, _: rows[0], [points - mean], None)
    mean_square = squares / jnp.maximum(span.rank, 1).astype(dtype)

    def judge(covariance: Covariance, points: Array, mean: Array, mean_square: Array) -> Any:
        def piece(start: Array, size: int) -> tuple[Array, Array]:
            rows, centre, square = (
                a if len(a) == 1 else slice_rows(a, start, size)
                for a in (points, mean, mean_square)
            )
            slack = hidden_spread(covariance, square) + cutoff * (jnp.abs(rows) + jnp.abs(centre))
            off = (excess_off_support(covariance.span, rows - centre, slack) != 0).any(1)
            return off, ~jnp.isfinite(rows - centre).all(1)

        return map_in_pieces(piece, len(points), piece_rows(points.shape[1]))

    is_plain = outside <= jnp.maximum(mean_square, 1)
    off, failed = unless_plain(is_plain, judge, covariance, points, mean, mean_square[:, None])
    value = -(log_normaliser(span) + squares) / 2
    return on_support_or_zero(value, off, failed | invalid).reshape(shape)


@functools.partial(jax.jit, static_argnums=2)
def _distance(normal: SingularNormal, z: Array, dtype: np.dtype) -> Array:
    normal, z = cast((normal, z), dtype)
    points, mean, shape = _as_rows(z, normal.mean)
    outside = product(points - mean, normal._covariance.span.relations.T)
    return norm(outside.T).reshape(shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sample(normal: SingularNormal, key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    mean, factor = cast((normal.mean, normal.factor), dtype)
    mean = jnp.broadcast_to(mean, shape + mean.shape)
    draws = jax.random.normal(key, (math.prod(mean.shape[:-1]), factor.shape[1]), dtype)
    return mean + product(draws, factor.T).reshape(mean.shape)
