"""Check the matrices from which a user builds a model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.arithmetic import product, safe_sqrt
from .._core.host import host_rule
from .._core.inputs import Data, as_array, as_vector, cast, check_finite, working_dtype
from .._distributions.covariance import analyse_cov
from ._dynamics import Parameters


def _matrix(name: str, value: Any, rows: int | None, columns: int | None) -> Data:
    """A finite matrix, also from a scalar or a vector. `None` allows any size."""
    given = as_array(name, value)
    matrix = given
    if given.ndim < 2:
        is_row = rows == 1 or (rows is None and columns is not None)
        matrix = given.reshape((1, -1) if is_row else (-1, 1))
    wanted = (rows, columns)
    if matrix.ndim != 2 or any(
        a not in (None, b) for a, b in zip(wanted, matrix.shape, strict=True)
    ):
        shape = ", ".join("any" if size is None else str(size) for size in wanted)
        hint = "; use jax.vmap for a batch" if matrix.ndim > 2 else ""
        raise ValueError(f"{name} has shape {given.shape}, but must be ({shape}){hint}")
    check_finite(name, matrix)
    return matrix


def _is_zero(value: Any) -> bool:
    return value is None or (isinstance(value, int | float) and value == 0)


@host_rule
def as_parameters(
    matrices: tuple, offsets: tuple, factor: Any = None, cov: Any = None, gain: Any = None
) -> Parameters:
    a, b, c, d = matrices
    n = len(_matrix("A", a, None, None))
    nothing = functools.partial(np.zeros, dtype=np.float32)
    a = _matrix("A", a, n, n)
    b = nothing((n, 0)) if b is None else _matrix("B", b, n, None)
    c = nothing((0, n)) if c is None else _matrix("C", c, None, n)
    p, m = len(c), b.shape[1]
    d = nothing((p, m)) if _is_zero(d) else _matrix("D", d, p, m)
    if factor is not None:
        factor = _matrix("factor", factor, n + p, None)
    elif gain is None:
        name = "cov (of w and v together)"
        factor = analyse_cov("cov", _matrix(name, cov, n + p, n + p)).factor
    else:
        gain, factor = (
            _matrix("gain", gain, n, p),
            analyse_cov("cov", _matrix("cov", cov, p, p)).factor,
        )
    constants = [
        nothing(size) if _is_zero(value) else as_vector(name, value, size)
        for name, value, size in zip(
            ("state_offset", "output_offset"), offsets, (n, p), strict=True
        )
    ]
    parts = (a, b, c, d, factor, *constants, nothing(n), nothing(n), nothing((n, p)))
    return _in_one_dtype(Parameters._make(parts), gain, working_dtype(a, b, c, d, factor))


@functools.partial(jax.jit, static_argnums=2)
def _in_one_dtype(model: Parameters, gain: Array | None, dtype: np.dtype) -> Parameters:
    model, gain = cast((model, gain), dtype)
    factor = model.cov_factor
    if gain is not None:
        factor = jnp.concatenate([product(gain, factor), factor])
    return model._replace(
        cov_factor=factor if factor.shape[1] else jnp.zeros((len(factor), 1), dtype)
    )


def start_factor(value: Any, n: int) -> Data:
    cov = as_array("x0_cov", value)
    if cov.ndim:
        return analyse_cov("x0_cov", _matrix("x0_cov", cov, n, n)).factor
    if isinstance(cov, np.ndarray) and not 0 <= cov < np.inf:
        raise ValueError(f"x0_cov is {value}, but a variance must be finite and not negative")
    return _equal_variances(cov, n)


@functools.partial(jax.jit, static_argnums=1)
def _equal_variances(variance: Array, n: int) -> Array:
    variances = jnp.repeat(variance, n)
    return jnp.diag(jnp.where(variances < 0, jnp.nan, safe_sqrt(variances)))
