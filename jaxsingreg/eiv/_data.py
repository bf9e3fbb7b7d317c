"""From samples to their triangle and their covariance."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._core.arithmetic import gram, norm, or_one
from .._core.batching import run_kernel
from .._core.host import host_rule
from .._core.inputs import (
    as_columns,
    as_flag,
    blank_where,
    cast,
    check_finite,
    check_width,
    cutoff_for,
    working_dtype,
)
from .._core.reduce import Centred, centred, cpu_chunk, reduce_rows
from .._core.tangents import carried_by
from .._regression.moments import row_moments


def reduce_data(parts: Sequence[Array], centre: bool) -> Centred:
    """Reduce a chunk of `(batch, rows, columns)` parts to lanes."""
    return centred(reduce_rows(parts, None, centre), centre)


@host_rule
def covariance(data: Any, *, centre: bool = True) -> Float[Array, "n n"]:
    """The covariance of `(T, n)` samples, with divisor `T`.

    Its rounding does not grow with `T` or with an offset, so exact relations stay exact.

    Parameters
    ----------
    data
        One sample in each row.
    centre
        Subtract the mean. Otherwise the moments are about zero, as in a regression
        without an intercept.
    """
    rows = as_columns("data", data)
    check_width("data", rows.shape[1], "; samples must be rows")
    if rows.size == 0:
        raise ValueError(f"data has shape {rows.shape}, but needs at least one row and one column")
    check_finite("data", rows)
    return _covariance(rows, as_flag("centre", centre), cutoff_for(rows), working_dtype(rows))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _covariance(rows: Array, centre: bool, cutoff: float, dtype: np.dtype) -> Array:
    rows = cast(rows, dtype)
    chunk = cpu_chunk(len(rows), centre + rows.shape[1])
    data = run_kernel(lambda rows: reduce_data([rows], centre), rows, cpu_chunk=chunk)
    # What centring leaves of a constant would count as a variable on the correlation scale.
    factor = jnp.where((norm(data.factor) > cutoff * data.scale)[None], data.factor, 0)
    moments, _ = row_moments(rows[:, :0], rows, None, data.mean, data.scale, centre)
    scale = or_one(data.scale)
    cov = carried_by(gram(factor), moments.cov * scale[:, None] * scale[None])
    return blank_where(data.failed, cov)
