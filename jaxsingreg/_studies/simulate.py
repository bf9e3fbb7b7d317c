"""Draw systems, data, and estimates."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.arithmetic import apply, gram, indices, pad_to, product
from .._core.batching import run_kernel
from .._core.factor import complete_qr, in_lanes
from .._core.host import host_rule
from .._core.inputs import (
    Data,
    Rows,
    as_coef,
    as_columns,
    as_count,
    as_flag,
    as_rank,
    as_vector,
    cast,
    check_finite,
    check_width,
    working_dtype,
)
from .._core.rank import default_cutoff
from .._core.reduce import Triangle
from .._core.results import check_single, describe
from .._distributions.covariance import analyse_factor
from .._distributions.normal import SingularNormal
from .._regression.result import Fit
from .._regression.solve import Layout, Options, as_options
from .._regression.stats import carriers_of, compress, fit_compressed


class System(NamedTuple):
    """True parameters: `coef` `(p, n)` and `cov` `(p, p)`."""

    coef: Float[Array, "p n"]
    cov: Float[Array, "p p"]


@host_rule
def random_system(key: Array, regressors: int, responses: int, rank: int) -> System:
    """Standard normal coefficients, and a covariance of this rank on a random support.

    The support is uniformly distributed, and the non-zero eigenvalues lie between 1/4 and 4.
    """
    sizes = as_count("regressors", regressors, 0), as_count("responses", responses)
    check_width("the system", sum(sizes))
    as_rank(as_count("rank", rank, 0), responses)
    return _random_system(key, *sizes, int(rank))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_system(key: Array, regressors: int, responses: int, rank: int) -> System:
    draws_key, sizes_key = jax.random.split(key)
    draws = jax.random.normal(draws_key, (responses, regressors + max(rank, 1)))
    coef, directions = jnp.split(draws, [regressors], axis=1)
    basis = run_kernel(lambda a: complete_qr(in_lanes(a))[0], directions, cpu_chunk=128)
    sizes = 2 ** jax.random.uniform(sizes_key, (rank, 1), minval=-1, maxval=1)
    return System(coef, gram(sizes * basis.T[:rank]))


def _parameters(coef: Any, cov: Any, intercept: Any, x: Data) -> tuple[Data, list[Any], Data]:
    """Checked coefficients for rows like `x`, the terms of the constant, and a noise factor."""
    noise = cov if isinstance(cov, SingularNormal) else SingularNormal(0, cov)
    check_single(noise, noise.mean.ndim - 1)
    coef = as_coef(coef, len(noise.factor), x.shape[1])
    offsets: list[Any] = [noise.mean]
    if intercept is not None:
        offsets.append(as_vector("intercept", intercept, len(coef)))
    return coef, offsets, noise.factor


@host_rule
def simulate(
    key: Array, x: Any, coef: Any, cov: Any, *, intercept: Any = None
) -> Float[Array, "N p"]:
    """Draw `y = coef @ x + intercept + e` for each row of `x`, with `e ~ N(0, cov)`.

    `cov` may be singular, or a `SingularNormal`. The draws obey its relations to rounding.
    """
    x = as_columns("x", x)
    check_finite("x", x)
    coef, offsets, factor = _parameters(coef, cov, intercept, x)
    return _simulate(key, x, coef, offsets, factor, working_dtype(x, coef, factor))


@functools.partial(jax.jit, static_argnums=5)
def _simulate(
    key: Array, x: Array, coef: Array, offsets: list[Array], factor: Array, dtype: np.dtype
) -> Array:
    x, coef, offsets, factor = cast((x, coef, offsets, factor), dtype)
    # XLA would otherwise draw a random x twice: once for the product, once for the fit.
    x = jax.lax.optimization_barrier(x)
    draws = jax.random.normal(key, (len(x), factor.shape[1]), dtype)
    return product(x, coef.T) + jnp.stack(offsets).sum(0, keepdims=True) + product(draws, factor.T)


class FixedDesign(eqx.Module):
    """Regressors that stay the same in every replicate, compressed once.

    Parameters
    ----------
    x, intercept
        As in `fit`.
    """

    _triangle: Triangle
    _layout: Layout = eqx.field(static=True)

    def __init__(self, x: Any, *, intercept: bool = False) -> None:
        x = as_columns("x", x)
        check_width("x", x.shape[1])
        check_finite("x", x)
        if 0 in (len(x), x.shape[1] + as_flag("intercept", intercept)):
            raise ValueError(f"x has shape {x.shape}, which is no design")
        self._triangle, self._layout = _compress_design(x, intercept)

    @property
    def nobs(self) -> Array:
        return self._triangle.nobs

    @host_rule
    def sample_fit(
        self,
        key: Array,
        coef: Any,
        cov: Any,
        *,
        intercept: Any = None,
        rank: int | Array | None = None,
    ) -> Fit:
        """A `Fit` distributed exactly as `fit(x, simulate(key, x, coef, cov))`.

        Its coefficients are matrix normal and its covariance singular Wishart. They are
        drawn directly, at a cost that does not depend on the number of rows.

        Parameters
        ----------
        coef, cov, intercept
            The true parameters, as in `simulate`.
        rank
            As in `fit`.
        """
        check_single(self, self.nobs.ndim)
        coef, offsets, factor = _parameters(
            coef, cov, intercept, np.empty((0, self._layout.regressors))
        )
        if not self._layout.intercept and intercept is not None:
            raise ValueError("a true intercept needs FixedDesign(x, intercept=True)")
        if factor.shape[1] > len(factor):
            factor = analyse_factor("cov", factor, len(factor)).factor
        dtype = working_dtype(self.nobs, coef, factor)
        options = as_options(rank, None, None, len(coef))
        return _sample_fit(self, key, coef, offsets, factor, options, dtype)

    def __repr__(self) -> str:
        return describe(self, "nobs")


@host_rule
def _compress_design(x: Any, intercept: bool) -> tuple[Triangle, Layout]:
    rows = Rows(x, x[:, :0], None)
    layout = Layout.of(rows, intercept)
    return _design_triangle(rows, layout, working_dtype(x)), layout


@functools.partial(jax.jit, static_argnums=(1, 2))
def _design_triangle(rows: Rows, layout: Layout, dtype: np.dtype) -> Triangle:
    return compress(cast(rows, dtype), layout)[0]


@functools.partial(jax.jit, static_argnums=6)
def _sample_fit(
    design: FixedDesign,
    key: Array,
    coef: Array,
    offsets: list[Array],
    factor: Array,
    options: Options,
    dtype: np.dtype,
) -> Fit:
    # Rotated by the Q of the design, the noise is still white: its first rows perturb the
    # coefficients, and the rest reduce to Bartlett's triangle of a Wishart matrix.
    (x, x_shift, nobs, rows), coef, offsets, factor = cast(
        (design._triangle, coef, offsets, factor), dtype
    )
    (responses, sources), width = factor.shape, len(x)
    normal_key, square_key = jax.random.split(key)
    top, bottom = jnp.split(
        jax.random.normal(normal_key, (width + sources, sources), dtype), [width]
    )
    freedom = nobs - width - jnp.arange(sources, dtype=dtype)
    lengths = jnp.sqrt(jax.random.chisquare(square_key, jnp.maximum(freedom, 1), dtype=dtype))
    white = jnp.concatenate([top, jnp.triu(bottom, 1) + jnp.diag(lengths)])
    white = jnp.where(indices(len(white), 2) < rows, white, 0) / jnp.sqrt(nobs)

    layout, side = design._layout, width + responses
    y = pad_to(product(white, factor.T), side)
    y += pad_to(product(x[:, int(layout.intercept) :], coef.T), side)
    offset = jnp.stack(offsets).sum(0)
    if not layout.intercept:
        # A design without an intercept cannot hold the mean of a `SingularNormal`.
        offset = jnp.where(offset == 0, 0, offset * jnp.nan)
    shift = jnp.concatenate([x_shift, apply(coef, x_shift) + offset])
    triangle = Triangle(jnp.concatenate([pad_to(x, side), y], axis=1), shift, nobs, rows)
    layout = layout._replace(y_cutoff=default_cutoff(dtype))
    return fit_compressed(triangle, carriers_of(triangle, layout.intercept), options, layout)
