"""What the result classes share."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool

from .host import is_traced

T = TypeVar("T")

_MOST_VALUES_SHOWN = 36
_MEMBERS_SHOWN = 10


class Flagged(eqx.Module):
    """A result with a status in each batch member."""

    status: eqx.AbstractVar[Array]
    _advice: ClassVar[Mapping[Any, str]]

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether no flag is raised."""
        return self.status == 0

    def check(self) -> Self:
        """Raise `ValueError` with cause, remedy and batch members if a flag is raised.

        Call it outside `jax.jit`. Returns the result itself.
        """
        raise_on_flags(self.status, self._advice)
        return self


def status_of(flags: Mapping[Any, Any]) -> Array:
    """The sum of the flags whose condition holds."""
    raised = (jnp.where(holds, jnp.int32(flag), 0) for flag, holds in flags.items())
    return sum(raised, jnp.int32(0))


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


def each_member(function: Callable[[Any], T], result: Any, batch_axes: int) -> T:
    """`function(result)`, mapped over the axes that a batched result has in front."""
    for _ in range(batch_axes):
        function = jax.vmap(function)
    return function(result)


def raise_on_flags(status: ArrayLike, advice_for: Mapping[Any, str]) -> None:
    """Raise `ValueError` with the advice for each flag, and the batch members that have it."""
    status = np.asarray(status)
    lines = [
        f"{flag.name}{_members(status & flag)}: {advice}"
        for flag, advice in advice_for.items()
        if (status & flag).any()
    ]
    if lines:
        raise ValueError("\n".join(lines))


def _members(flagged: np.ndarray) -> str:
    if flagged.ndim == 0:
        return ""
    found = np.argwhere(flagged)
    shown = [i[0] if len(i) == 1 else tuple(i) for i in found[:_MEMBERS_SHOWN].tolist()]
    listing = ", ".join(map(str, shown)) + (", ..." if len(found) > len(shown) else "")
    return f" in {len(found)} of {flagged.size} batch members ({listing})"
