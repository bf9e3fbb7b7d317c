"""The closed-form maximum-likelihood estimator."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from .._core.batching import broadcast_lanes, run_kernel
from .._core.factor import in_lanes
from .._core.host import host_rule
from .._core.inputs import Rows, as_rows, cast, padded, working_dtype
from .._core.merge import combine
from .._core.mesh import as_mesh, explicit_axes, gathered, on_each_device
from .._core.reduce import cpu_chunk, reduce_rows
from .assemble import assemble
from .moments import row_moments
from .result import Fit
from .solve import Estimate, Layout, Options, as_options, solve
from .stats import compress, fit_compressed, pool


@host_rule
def fit(
    x: Any,
    y: Any,
    *,
    intercept: bool = False,
    weights: Any = None,
    rank: int | Array | None = None,
    resolution: Any = None,
    rtol: float | Array | None = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Fit `y = Θx + e`, `e ~ N(0, Σ)`, where `Σ` may be singular and `x` collinear.

    The estimates are `Θ = Y X⁺` and `Σ = R R' / N` for the residuals `R`, and they
    maximise the likelihood among covariances of the rank that `R` has. Batch the call
    with `jax.vmap`.

    Parameters
    ----------
    x, y
        Regressors `(N, n)` and responses `(N, p)`. A 1-D array is one column.
    intercept
        Fit a constant too. It counts in `x_rank` and stays out of the minimum norm.
    weights
        Frequency weights `(N,)`. A row of weight 0 is ignored even if it holds NaN.
    rank
        Keep at most this many noise directions. The weakest go, each response measured
        against its resolution if given, else against its own spread.
    resolution
        The step to which `y` was rounded, a scalar or `(p,)`. Directions that rounding
        explains are not noise.
    rtol
        The relative size below which a direction is rounding. By default 16 eps.
    mesh
        The rows are sharded over all axes of this `jax.sharding.Mesh`, which may span
        hosts. Each device reduces its own, and only triangles travel.

    Examples
    --------
    >>> import jaxsingreg as jsr
    >>> x = [1, 2, 3, 4, 5]
    >>> shares = [[0.2, 0.8], [0.4, 0.6], [0.3, 0.7], [0.6, 0.4], [0.5, 0.5]]
    >>> result = jsr.fit(x, shares, intercept=True)
    >>> print(result.rank, abs(result.relations[0]))
    1 [0.70710678 0.70710678]

    References
    ----------
    Kuntz and Rawlings, *On multivariate linear regression with singular error
    covariances*, TWCCC report 2023-02, Proposition 13.
    """
    rows = as_rows(x, y, weights)
    layout, dtype = Layout.of(rows, intercept), working_dtype(rows.x, rows.y)
    options = as_options(rank, resolution, rtol, rows.y.shape[1])
    if as_mesh(mesh) is None:
        if any(isinstance(a, Array) and explicit_axes(a)[0] for a in rows[:2]):
            raise ValueError("the rows are sharded over devices; pass their mesh as mesh=")
        return _fit(rows, options, layout, dtype)
    return _fit_sharded(rows, options, layout, dtype, mesh)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _fit_sharded(rows: Rows, options: Options, layout: Layout, dtype: np.dtype, mesh: Mesh) -> Fit:
    def on_device(rows: Rows, options: Options) -> Fit:
        triangles, carriers = gathered(compress(rows, layout), mesh)
        triangle = combine(jax.lax.stop_gradient(triangles))
        return fit_compressed(triangle, pool(carriers, layout.intercept), options, layout)

    rows, options = cast((rows, options), dtype)
    rows = padded(rows, -(-len(rows.x) // mesh.size) * mesh.size)
    return on_each_device(on_device, mesh, rows, options)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fit(rows: Rows, options: Options, layout: Layout, dtype: np.dtype) -> Fit:
    (x, y, weights), options = cast((rows, options), dtype)

    def kernel(x: Array, y: Array, weights: Array | None, options: Options) -> Estimate:
        triangle = reduce_rows([x, y], weights, layout.intercept)
        return solve(*broadcast_lanes((triangle, jax.tree.map(in_lanes, options))), layout)

    chunk = cpu_chunk(len(x), layout.intercept + x.shape[1] + y.shape[1])
    estimate = run_kernel(kernel, x, y, weights, options.usable()[0], cpu_chunk=chunk)
    moments = row_moments(x, y, weights, estimate.mean, estimate.scale, layout.intercept)
    return assemble(estimate, *moments, options, layout)
