"""What the result classes share."""

import textwrap
from typing import Any

import jax
import numpy as np

from .host import is_traced

_MOST_VALUES_SHOWN = 36


def describe(result: Any, *fields: str) -> str:
    """A `repr` with the values of small fields and the shapes of the rest."""
    lines = [f"{name}={_show(getattr(result, name), len(name) + 1)}," for name in fields]
    return f"{type(result).__name__}(\n{textwrap.indent(chr(10).join(lines), '  ')}\n)"


def _show(value: Any, margin: int) -> str:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return repr(value)
    if is_traced(value) or value.size > _MOST_VALUES_SHOWN:
        return f"{value.dtype}{list(value.shape)}"
    return np.array2string(np.asarray(value), precision=5, separator=", ", prefix=" " * margin)


def check_single(result: Any, batch_axes: int) -> None:
    if batch_axes:
        name = type(result).__name__
        raise ValueError(
            f"this {name} is a batch; map the call over it with jax.vmap, or pick one "
            "member with jax.tree.map(lambda a: a[i], ...)"
        )
