"""Run a function on each device of a mesh."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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


def as_on_each_device(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """A context in which to trace code that `on_each_device` will run."""
    if mesh is None:
        return nullcontext()
    manual = dict.fromkeys(mesh.axis_names, AxisType.Manual)
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual))


def outside_shard_map() -> AbstractContextManager[Any]:
    """A context in which concrete arrays can be computed while a `shard_map` is traced."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return nullcontext()
    automatic = dict.fromkeys(mesh.axis_names, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(automatic))


def explicit_axes(array: Any) -> tuple[Any, ...]:
    """The explicit mesh axes, or None, over which each axis of `array` is sharded."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def where_the_batch_lies(function: Callable[..., T], args: Any, batch_axes: int) -> T:
    """`function(*args)`; if the leading axes are explicitly sharded, shard by shard."""
    sharded = [leaf for leaf in jax.tree.leaves(args) if any(explicit_axes(leaf)[:batch_axes])]
    if not sharded:
        return function(*args)
    by_axis = zip(*(explicit_axes(leaf)[:batch_axes] for leaf in sharded), strict=True)
    return jax.shard_map(
        function,
        mesh=jax.typeof(sharded[0]).sharding.mesh,
        in_specs=jax.tree.map(lambda leaf: PartitionSpec(*explicit_axes(leaf)[:batch_axes]), args),
        out_specs=PartitionSpec(*(next(filter(None, names), None) for names in by_axis)),
        check_vma=False,
    )(*args)


def gathered(tree: T, mesh: Mesh) -> T:
    """Every device's `tree`, stacked along a new first axis."""
    return lax.all_gather(tree, mesh.axis_names)
