"""The Frisch scheme: the noises of different variables are uncorrelated."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .._core.arithmetic import apply, keep_leading, norm, product
from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.host import host_rule, is_traced
from .._core.inputs import as_array, as_bounded, as_vector, blank_where, cast, working_dtype
from .._core.results import check_single, describe
from .._core.tangents import with_rule
from ._corank import Bounds, bound_corank
from ._root import Root, cpu_chunk, outer_gram, root_of, row_space, tolerance, whitened_rounding
from ._status import ADVICE, Checked, Status, first_flag


class Frisch(Checked):
    """Bounds on the most relations that uncorrelated noise allows, with their certificates.

    `K` is the inverse of `cov`. Under `jax.vmap` every field gains the batch axes in front.

    Attributes
    ----------
    corank_lower, corank_upper
        The largest corank lies between these, and is known when they are equal.
    noise_var
        The certificate of the lower bound: `diag(noise_var) K` has no eigenvalue above 1,
        and `corank_lower` of them within `tol` of 1. Other variances may do as well.
    signal, relations
        `cov - diag(noise_var)`, and its orthonormal relations, padded with zero rows.
    signs
        The sign test's certificate: ±1 that make every `signs[i] K[i, j] signs[j]` positive,
        so that the largest corank is 1. Zeros if there are none.
    dual, dual_value
        A semidefinite `Y` with `Y[i, i] ≥ K[i, i]`, and `trace(cov Y)`, which bounds the corank.
    guttman
        The bound that counts the eigenvalues of `cov - diag(1 / K[i, i])` at or below zero.
    simplex
        If the sign test passes, the relations are exactly the positive combinations of
        these rows, the elementary regressions `signs[i] K[i]`. Otherwise NaN.
    tol
        The tolerance that was used.
    status
        Flags of `Status`. An interval that stays open raises none.
    """

    corank_lower: Int[Array, "*batch"]
    corank_upper: Int[Array, "*batch"]
    noise_var: Float[Array, "*batch n"]
    signal: Float[Array, "*batch n n"]
    relations: Float[Array, "*batch n n"]
    signs: Int[Array, "*batch n"]
    dual: Float[Array, "*batch n n"]
    dual_value: Float[Array, "*batch"]
    guttman: Int[Array, "*batch"]
    simplex: Float[Array, "*batch n n"]
    tol: Float[Array, "*batch"]

    @property
    def closed(self) -> Bool[Array, "*batch"]:
        """Whether the bounds meet, so that the largest corank is known."""
        return self.ok & (self.corank_lower == self.corank_upper)

    @property
    def sign_positive(self) -> Bool[Array, "*batch"]:
        """Whether the sign test passes: there is one relation, and never two."""
        return self.signs[..., 0] != 0

    @host_rule
    def coef_bounds(self, response: int = -1) -> Float[Array, "*batch n-1 2"]:
        """The least and greatest coefficient of each other variable over all solutions.

        The relation is solved for the variable `response`. NaN unless `sign_positive`.
        """
        size = self.simplex.shape[-1]
        response = int(as_bounded("response", response, -size, size - 1)) % size
        simplex = jnp.asarray(self.simplex)
        coef = -jnp.delete(simplex, response, axis=-1) / simplex[..., response, None]
        return jnp.stack([coef.min(-2), coef.max(-2)], axis=-1)

    @host_rule
    def solution(self, weights: Any) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The relation `weights @ simplex` and its noise variances.

        The `(n,)` weights are not negative and not all zero. NaN unless `sign_positive`.
        """
        check_single(self, self.status.ndim)
        weights = as_vector("weights", weights, len(self.simplex))
        if isinstance(weights, np.ndarray) and (weights.min() < 0 or not weights.any()):
            raise ValueError(f"weights are {weights}, but must not be negative or all zero")
        simplex, weights = cast((self.simplex, weights), working_dtype(self.simplex, weights))
        relation = apply(simplex.T, weights)
        failed = ~((weights >= 0).all() & (weights > 0).any())
        return blank_where(failed, (relation, weights / jnp.abs(relation)))

    def __repr__(self) -> str:
        return describe(
            self, "corank_lower", "corank_upper", "sign_positive", "status", "noise_var"
        )


@host_rule
def frisch(cov: Any, *, tol: float | Array | None = None) -> Frisch:
    """Bound the most relations that `cov - diag(d)` can hold for noise variances `d ≥ 0`.

    The lower bound comes from reweighted minimum-trace factor analysis, and the upper one
    from the sign test, the dual of that problem and Guttman's bound. Up to three variables
    they always meet. Neither depends on units.

    Parameters
    ----------
    cov
        A positive definite covariance, `(n, n)`.
    tol
        A relation counts when the signal has at most this share of its variance. By default
        6e-8 in float64 and 1e-3 in float32, or what rounding leaves in an ill-conditioned `cov`.

    Examples
    --------
    >>> from jaxsingreg import eiv
    >>> result = eiv.frisch([[10, 3, 3], [3, 2, 1], [3, 1, 2]])
    >>> print(result.corank_lower, result.corank_upper, result.noise_var.round(9))
    2 2 [1. 1. 1.]

    References
    ----------
    Tatikonda, *Identification of linear systems in noisy data*, MIT, 1993, section 2.4.
    """
    cov = as_array("cov", cov)
    root = root_of(cov)
    if isinstance(cov, np.ndarray) and not is_traced(root.rank) and int(root.rank) < len(cov):
        raise ValueError(ADVICE[Status.SINGULAR])
    return _frisch(root, tolerance(root, tol))


@jax.jit
def _frisch(root: Root, tol: Array) -> Frisch:
    size, dtype = len(root.scale), root.scale.dtype
    bad_tol = ~((tol > 0) & (tol < 1))
    status = first_flag(
        (root.failed | bad_tol, Status.INVALID), (root.rank < size, Status.SINGULAR)
    )
    failed = status != 0
    factor, inverse = (jnp.where(failed, jnp.eye(size, dtype=dtype), a) for a in root[:2])

    units = norm(inverse.T)
    scaled_cov, scaled_inverse = outer_gram(factor * units[:, None]), inverse / units[:, None]
    rounding, tol = whitened_rounding(root), jnp.where(failed, 0.5, tol)

    def kernel(*args: Array) -> Bounds:
        return bound_corank(*broadcast_lanes(jax.tree.map(in_lanes, args)))

    bounds = run_kernel(
        kernel, scaled_cov, scaled_inverse, tol, rounding, cpu_chunk=cpu_chunk(size)
    )
    best, cov = bounds.best, outer_gram(factor)
    rows = keep_leading(product(inverse, best.vectors).T[::-1], best.corank)
    relations = row_space(rows, units, root.cutoff, best.corank).support.T
    noise_var = with_rule(_noise_tangent, (best.noise / units / units, cov), cov, best.corank)[0]
    dual = bounds.dual * units[:, None] * units[None]
    relations, dual, dual_value = with_rule(_no_tangent, (relations, dual, bounds.dual_value), cov)
    signs = jnp.where(failed, 0, bounds.signs)
    result = Frisch(
        status=status,
        corank_lower=jnp.where(failed, 0, best.corank),
        corank_upper=jnp.where(failed, size, bounds.upper),
        noise_var=noise_var,
        signal=cov - jnp.diag(noise_var),
        relations=relations,
        signs=signs,
        dual=dual,
        dual_value=dual_value,
        guttman=jnp.where(failed, size, bounds.guttman),
        simplex=blank_where(signs[0] == 0, signs.astype(dtype)[:, None] * outer_gram(inverse)),
        tol=tol,
    )
    return blank_where(failed, result)


def _no_tangent(value: Any, d_cov: Array) -> Any:
    """NaN for what the solver found: a silent zero would pass for a derivative."""
    return jax.tree.map(lambda a: jnp.full_like(a, jnp.nan) * d_cov.sum(), value)


def _noise_tangent(value: tuple[Array, Array], d_cov: Array, corank: Array) -> tuple[Array, Array]:
    noise_var, cov = value
    if len(cov) != 3:
        return _no_tangent(noise_var, d_cov), d_cov

    def closed_form(cov: Array) -> Array:
        opposite = jnp.stack([cov[1, 2], cov[0, 2], cov[0, 1]])
        return jnp.diagonal(cov) - jnp.roll(opposite, 1) * jnp.roll(opposite, 2) / opposite

    defined = jnp.where(corank == 2, 1, jnp.nan)
    return defined * jax.jvp(closed_form, (cov,), (d_cov,))[1], d_cov
