"""Time functions eagerly and under `jit`, `vmap` and `grad`, each beside its peers.

`JAXSINGREG_CASES=filter,tls` keeps the rows whose label, such as `tls small vmap`, holds
one of those strings. Compiling is most of the cost, so each interface runs on the one
size that tests it hardest, unless `JAXSINGREG_GRID=full`.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .timing import compiled, milliseconds, print_table, race, seconds, verdict

INTERFACES = ("eager", "jit", "vmap", "grad")
NO_GRAD = INTERFACES[:3]
# Overheads show on small problems and arithmetic on large ones.
_USUAL = {"small": ("eager", "vmap"), "large": ("jit", "grad")}
# A loop's time is proportional to its length, so host peers get a sample of the batch.
_LOOPED = 16


class Case(NamedTuple):
    """A job, done by us and by peers that take the same arrays and give the same answer.

    Attributes
    ----------
    ours, peers
        Functions in JAX that return a pytree. Peers go through the same transformation.
    arguments
        `arguments(rng, *size)` gives a tuple of NumPy arrays; floating ones are cast.
    sizes
        By name. Any but `"small"` and `"large"` runs under every interface.
    host_peers
        Functions of NumPy arrays. They loop over a batch, and have no gradient.
    interfaces
        `grad` differentiates a weighted sum of the answer in the arguments `wrt`.
    optional
        Interfaces to leave to the full grid, because another case runs much the same code.
    batch
        The members under `vmap` at the size `"small"`; other sizes get `large_batch`.
    tolerance
        The power of eps by which answers may differ, relative to the largest entry.
    summary
        What is compared of an answer, if it is random or not unique.
    """

    name: str
    ours: Callable[..., Any]
    arguments: Callable[..., tuple[np.ndarray, ...]]
    sizes: Mapping[str, tuple[Any, ...]]
    peers: Mapping[str, Callable[..., Any]] = {}
    host_peers: Mapping[str, Callable[..., Any]] = {}
    interfaces: tuple[str, ...] = INTERFACES
    wrt: tuple[int, ...] = (0,)
    batch: int = 1024
    large_batch: int = 4
    tolerance: float = 1 / 3
    summary: Callable[[Any], Any] = lambda answer: answer
    optional: tuple[str, ...] = ()


def _score(function: Callable[..., Any]) -> Callable[..., jax.Array]:
    def score(*args: Any) -> jax.Array:
        leaves = [jnp.ravel(a) for a in jax.tree.leaves(function(*args))]
        # Unequal weights, so that no part of the gradient cancels.
        return sum(jnp.vdot(a, 2 + np.cos(np.arange(a.size, dtype=a.dtype))) for a in leaves)

    return score


def _prepare(
    function: Callable[..., Any], interface: str, wrt: tuple[int, ...], args: Any
) -> tuple[Callable[[], Any], float]:
    """A warm call, and the seconds it took to get one."""
    if interface == "eager":

        def call() -> Any:
            return jax.block_until_ready(function(*args))

        return call, seconds(call)
    if interface == "vmap":
        function = jax.vmap(function)
    elif interface == "grad":
        function = jax.grad(_score(function), wrt)
    return compiled(function, *args)[:2]


def _stack(members: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def _check(label: str, ours: Any, theirs: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        allowed = tolerance * (np.abs(b).max(initial=0) or 1)
        np.testing.assert_allclose(a, b, 0, allowed, equal_nan=False, err_msg=label)


def _row(case: Case, size: str, interface: str, dtype: np.dtype, rounds: int) -> dict[str, str]:
    rng, batched = np.random.default_rng(0), interface == "vmap"
    count = (case.batch if size == "small" else case.large_batch) if batched else 1
    members = [
        jax.tree.map(
            lambda a: a.astype(dtype) if a.dtype.kind == "f" else a,
            case.arguments(rng, *case.sizes[size]),
        )
        for _ in range(count)
    ]
    args = jax.device_put(_stack(members) if batched else members[0])
    ours, compile_seconds = _prepare(case.ours, interface, case.wrt, args)
    runs = {who: _prepare(peer, interface, case.wrt, args)[0] for who, peer in case.peers.items()}
    hosts = {} if interface == "grad" else case.host_peers
    looped = members[:_LOOPED]
    for who, peer in hosts.items():
        runs[who] = lambda peer=peer: [peer(*member) for member in looped]

    def compared(answer: Any, is_list: bool) -> list[Any]:
        if interface == "grad":
            return [answer]
        if batched and not is_list:
            answer = jax.device_get(answer)
            answer = [jax.tree.map(lambda a, i=i: a[i], answer) for i in range(len(looped))]
        return [case.summary(each) for each in (answer if batched or is_list else [answer])]

    expected, tolerance = compared(ours(), False), float(np.finfo(dtype).eps) ** case.tolerance
    for who, run in runs.items():
        label = f"{case.name} {size} {interface} against {who}"
        _check(label, expected, compared(run(), who in hosts), tolerance)

    times = race({"ours": ours} | runs, rounds)
    times |= {who: times[who] * count / len(looped) for who in hosts}
    shape = ", ".join(map(str, case.sizes[size]))
    row = {"function": case.name, "size": f"{count} of {shape}" if batched else shape}
    row |= {"interface": interface, "ours": milliseconds(times["ours"])}
    row |= {"compile s": f"{compile_seconds:.1f}"}
    ratios = []
    for kind, names in (("JAX", case.peers), ("host", hosts)):
        best = min(names, key=times.__getitem__, default=None)
        row[f"{kind} peer"] = row[f"{kind} ratio"] = ""
        if best is not None:
            ratios.append(times[best] / times["ours"])
            row[f"{kind} peer"] = f"{best} {milliseconds(times[best])}"
            row[f"{kind} ratio"] = f"{ratios[-1]:.2f}"
    # No call into JAX is as quick as a tiny one into NumPy, so eager calls race their own kind.
    judged = ratios[:1] if interface == "eager" else ratios
    return row | {"target": verdict(min(judged), 1) if judged else ""}


def run_cases(title: str, cases: Iterable[Case], dtype: np.dtype, rounds: int) -> None:
    """Check and time the chosen rows of these cases, and print them as one table."""
    wanted = os.environ.get("JAXSINGREG_CASES", "").split(",")
    full = os.environ.get("JAXSINGREG_GRID") == "full"
    rows = [
        # There are many rows, so each gets a fifth of the rounds.
        _row(case, size, interface, dtype, max(rounds // 5, 1))
        for case in cases
        for size, interface in itertools.product(case.sizes, case.interfaces)
        if (full or interface in set(_USUAL.get(size, INTERFACES)) - set(case.optional))
        and any(part in f"{case.name} {size} {interface}" for part in wanted)
    ]
    if rows:
        print_table(f"{title}, {dtype}, ms", rows)
