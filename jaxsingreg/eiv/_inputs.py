"""Checks on what the schemes take beside a covariance."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.host import is_traced
from .._core.inputs import Data, as_array, as_bounded, as_integers, check_finite


def as_corank(value: Any, size: int, name: str = "corank") -> Data:
    if size < 2:
        raise ValueError("cov has one variable, but a relation needs at least two")
    return as_bounded(name, value, 1, size - 1)


def as_mask(name: str, value: Any, size: int, ndim: int = 1) -> tuple[Data, Any]:
    """Which of `size` places some indices name, and whether traced ones are unusable."""
    index = as_integers(name, value, ndim).reshape(-1)
    as_corank(len(index), size, f"the length of {name}")
    places = np.arange(size, dtype=index.dtype if index.dtype.kind == "i" else None)[None]
    mask = ((index[:, None] == places) | (index[:, None] == places - size)).any(0)
    bad = mask.sum() != len(index)
    if not is_traced(bad) and bad:
        raise ValueError(f"{name} is {value}, but needs distinct indices from 0 to {size - 1}")
    return mask, bad


def as_square(name: str, value: Any, size: int, what: str) -> Data:
    """A finite `(size, size)` matrix, or the `(size,)` diagonal of one."""
    array = as_array(name, value)
    if array.shape not in ((size,), (size, size)):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be ({size}, {size}) or its diagonal "
            f"({size},), {what}"
        )
    check_finite(name, array)
    return array


def as_matrix(array: Data) -> Data:
    """The matrix that `as_square` stands for."""
    if array.ndim == 2:
        return array
    return np.diag(array) if isinstance(array, np.ndarray) else jnp.diag(array)


def as_size(name: str, value: Any) -> Data:
    """A scalar that is not negative."""
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(f"{name} has shape {array.shape}, but must be a scalar")
    if isinstance(array, np.ndarray) and not array >= 0:
        raise ValueError(f"{name} is {array}, but must be zero or more")
    return array
