"""Run a function on each device of a mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")


def as_mesh(mesh: Any) -> Mesh | None:
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    return mesh


def on_each_device(function: Callable[..., T], mesh: Mesh, split: Any, shared: Any) -> T:
    """`function(share of split, shared)`, which must end with the same result everywhere.

    The first axis of `split` is divided over all axes of the mesh.
    """
    specs = PartitionSpec(mesh.axis_names), PartitionSpec()
    arguments = (split, shared)
    if AxisType.Explicit in mesh.axis_types:
        arguments = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    run = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    return run(*arguments)


def gathered(tree: T, mesh: Mesh) -> T:
    """Every device's `tree`, stacked along a new first axis."""
    return lax.all_gather(tree, mesh.axis_names)
