"""Run a trial many times, a batch at a time."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from tqdm import tqdm

from .._core.batching import even_split
from .._core.host import is_traced, refuse_seed
from .._core.inputs import as_count, as_flag
from .._core.mesh import as_mesh, as_on_each_device, gathered, on_each_device
from .summary import Tally, pool, summarise, tally_values
from .trial import Trial

MAX_REPLICATES = 2**31
# On a CPU, batches that stay in the cache are the fastest.
_CPU_BATCH_BYTES = 48 * 2**20
# float32 counts exactly up to 2**24, and a batch bounds the wait after Ctrl-C.
_MAX_BATCH = 2**20
_QUIET_SECONDS = 2
_USABLE_SHARE = 0.8


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `monte_carlo`. `result` covers the first `completed` replicates."""

    def __init__(self, result: Any, completed: int) -> None:
        super().__init__(
            f"stopped after {completed:,} replicates, which are in this exception's .result "
            "(at a prompt or in a notebook, sys.last_value.result)"
        )
        self.result, self.completed = result, completed


def monte_carlo(
    trial: Callable[[Array], Any],
    key: Array,
    replicates: int,
    *,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    reduce: bool = False,
    progress: bool | None = None,
) -> Any:
    """Run `trial(jax.random.fold_in(key, i))` for every `i` below `replicates`.

    The trial is compiled once and mapped over each batch with `jax.vmap`. It runs in JAX's
    current precision. The draws depend on neither batch size nor devices.

    Parameters
    ----------
    trial
        Takes a key and returns a pytree of arrays.
    batch_size
        The most replicates to run at once. By default it is chosen to fit memory.
    mesh
        Spread each batch over all devices of this `jax.sharding.Mesh`.
    reduce
        Return a `Summary` instead of every replicate, in constant memory.
    progress
        Show a bar. By default it appears after two seconds in a terminal or notebook.

    Returns
    -------
    pytree or Summary
        The trial's results, stacked along a new first axis or reduced. The arrays are
        NumPy's, unless the call is itself being traced.

    Raises
    ------
    MemoryError
        At once, if the stacked results cannot fit.
    Interrupted
        On Ctrl-C, holding the replicates that were finished.
    """
    refuse_seed(key)
    replicates = as_count("replicates", replicates)
    if replicates > MAX_REPLICATES:
        raise ValueError(
            f"replicates is {replicates:,}, but the limit is {MAX_REPLICATES:,}; run several "
            "studies with different keys and reduce=True"
        )
    mesh, reduce = as_mesh(mesh), as_flag("reduce", reduce)
    with as_on_each_device(mesh):
        program, constants = Trial.trace(trial, jax.ShapeDtypeStruct(key.shape, key.dtype))
    if not jax.tree.leaves(program.shapes):
        raise ValueError("trial returns no arrays")
    size = _batch_size(program, replicates, batch_size, mesh)
    starts = range(0, replicates, size)

    def run(start: Any) -> Any:
        return _run_batch(constants, key, start, np.uint32(replicates), program, size, mesh, reduce)

    structure = jax.tree.structure(program.shapes)
    # Under an outer jit even a call on constants gives a tracer.
    if any(map(is_traced, [jnp.zeros(()), key, *constants])):
        batches = lax.map(run, np.array(starts, np.uint32))
        if reduce:
            return summarise(
                [pool(Tally(*map(_joined, tally))) for tally in batches], structure, replicates
            )
        return jax.tree.unflatten(structure, [_joined(leaf)[:replicates] for leaf in batches])

    store = _Tallies(program) if reduce else _Stacks(program, replicates)
    hidden = None if progress is None and "ipykernel" not in sys.modules else progress is False
    delay = 0 if progress else _QUIET_SECONDS
    with tqdm(
        total=replicates, disable=hidden, delay=delay, unit=" replicates", unit_scale=True
    ) as bar:
        try:
            pending = run(np.uint32(0))
            for start in starts:
                # The next batch is queued first, so that the device works while the host stores.
                finished, stop = pending, min(start + size, replicates)
                pending = run(np.uint32(stop)) if stop < replicates else None
                store.add(jax.device_get(finished), stop)
                bar.update(stop - start)
        except KeyboardInterrupt:
            raise Interrupted(store.result(structure), store.completed) from None
    return store.result(structure)


def _joined(batches: Array) -> Array:
    return batches.reshape(batches.shape[0] * batches.shape[1], *batches.shape[2:])


def _host_bytes() -> float:
    """The memory of this machine or container. Without `sysconf`, allocation itself fails."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    sysconf = getattr(os, "sysconf", lambda _: np.inf)
    installed = sysconf("SC_PHYS_PAGES") * sysconf("SC_PAGE_SIZE")
    return installed if allowed == "max" else min(installed, int(allowed))


def _batch_size(program: Trial, replicates: int, asked: int | None, mesh: Mesh | None) -> int:
    devices = 1 if mesh is None else mesh.size
    if asked is None:
        # The limit, unlike what is free, is the same for every host of a mesh.
        stats = (jax.local_devices() if mesh is None else mesh.local_devices)[0].memory_stats()
        room = (stats or {}).get("bytes_limit", 8 * _CPU_BATCH_BYTES) // 8
        most = room // program.working_bytes()
    else:
        most = as_count("batch_size", asked) // devices
    _, size = even_split(-(-replicates // devices), min(most, _MAX_BATCH))
    return size * devices


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _run_batch(
    constants: list[Any],
    key: Array,
    start: Array,
    stop: Array,
    program: Trial,
    size: int,
    mesh: Mesh | None,
    reduce: bool,
) -> list[Any]:
    """Per leaf of the trial: every replicate's value, or a `Tally` per device."""

    def run(offsets: Array, shared: Any) -> list[Any]:
        constants, key, start, stop = shared
        # Spare places in the last batch repeat the last replicate.
        index = jnp.minimum(start + offsets, stop - 1)
        leaves = jax.tree.leaves(
            jax.vmap(lambda i: program(constants, jax.random.fold_in(key, i)))(index)
        )
        if reduce:
            tallies = [tally_values(leaf, start + offsets < stop) for leaf in leaves]
            leaves = jax.tree.map(lambda a: a[None], tallies)
        return leaves if mesh is None else jax.tree.map(_joined, gathered(leaves, mesh))

    arguments = jnp.arange(size, dtype=jnp.uint32), (constants, key, start, stop)
    return run(*arguments) if mesh is None else on_each_device(run, mesh, *arguments)


class _Stacks:
    def __init__(self, program: Trial, replicates: int) -> None:
        needed, shapes = program.result_bytes() * replicates, jax.tree.leaves(program.shapes)
        try:
            if needed > _USABLE_SHARE * _host_bytes():
                raise MemoryError
            self._leaves = [np.empty((replicates, *leaf.shape), leaf.dtype) for leaf in shapes]
        except MemoryError:
            raise MemoryError(
                f"the stacked results need {needed / 1e9:,.1f} GB, which does not fit in memory; "
                "pass reduce=True, or return less from the trial"
            ) from None
        self.completed = 0

    def add(self, batch: list[np.ndarray], stop: int) -> None:
        for whole, part in zip(self._leaves, batch, strict=True):
            whole[self.completed : stop] = part[: stop - self.completed]
        self.completed = stop

    def result(self, structure: Any) -> Any:
        return jax.tree.unflatten(structure, [leaf[: self.completed] for leaf in self._leaves])


class _Tallies:
    """Running totals, kept on the host in float64 whatever the trial's precision."""

    def __init__(self, program: Trial) -> None:
        shapes = jax.tree.leaves(program.shapes)
        self._tallies = [Tally(*np.zeros((3, *leaf.shape))) for leaf in shapes]
        self.completed = 0

    def add(self, batch: list[Tally], stop: int) -> None:
        stacked = jax.tree.map(lambda a, b: np.concatenate([a[None], b]), self._tallies, batch)
        self._tallies, self.completed = list(map(pool, stacked)), stop

    def result(self, structure: Any) -> Any:
        return summarise(self._tallies, structure, self.completed)
