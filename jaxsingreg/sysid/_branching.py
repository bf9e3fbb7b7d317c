"""Keep a branch under `jax.vmap`, where a condition that varies would run both."""

from typing import Any

from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def in_any_member(flag: Array) -> Array:
    """Whether the flag is set anywhere in the batch."""
    return flag


@in_any_member.def_vmap
def _(_size: int, _batched: list[Any], flags: Array) -> tuple[Array, bool]:
    return in_any_member(flags.any()), False
