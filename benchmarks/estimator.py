"""`fit` beside its peers: batched, differentiated, and called eagerly."""

import statistics
from typing import Any

import jax
import numpy as np

import jaxsingreg as jsr

from .peers import jax_lstsq, normal_equations, peers
from .timing import compiled, milliseconds, print_table, race, seconds, verdict
from .workloads import CORE, NEIGHBOURS, SHARED, Workload, check_answers

GEOMETRIC_MEAN_TARGET = 4
GRADIENT_TARGET = 3
GPU_TARGET = 2
# On a GPU, batches grow to fill the card, and two more targets apply.
GPU_BATCH_FACTOR, GPU_OVER_LSTSQ, GPU_OVER_READING = 16, 20, 5
SLOW_SECONDS = 0.1


def job(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    fit = jsr.fit(x, y)
    return fit.coef, fit.cov, fit.rank, fit.nll


def _rivals(
    x: np.ndarray, y: np.ndarray, rank: int, factor: int
) -> tuple[dict[str, Any], dict[str, int]]:
    """Checked peers, and what to multiply each one's time by.

    A peer that is slow on `1 / factor` of the batch loops over it, so that part is enough.
    """
    part = (x if x.ndim == 2 else x[: len(x) // factor]), y[: len(y) // factor]
    rivals = peers(*part)
    for who, run in rivals.items():
        check_answers(who, run(), *part, rank)
    if factor == 1:
        return rivals, {}
    slow = {who: factor for who, run in rivals.items() if seconds(run) > SLOW_SECONDS}
    return {who: rivals[who] if who in slow else run for who, run in peers(x, y).items()}, slow


def _batched_row(
    name: str, load: Workload, dtype: np.dtype, rounds: int
) -> tuple[dict[str, str], float]:
    on_cpu = jax.default_backend() == "cpu"
    factor = 1 if on_cpu or load.systems < 100 else GPU_BATCH_FACTOR
    x, y = load._replace(systems=load.systems * factor).draw(dtype)
    data, axes = jax.device_put((x, y)), (None if load.shared_x else 0, 0)
    ours = compiled(jax.vmap(job, axes), *data)
    check_answers(name, ours.run(), x, y, load.rank)
    rivals, scaled = _rivals(x, y, load.rank, factor)
    np.testing.assert_array_equal(ours.run()[2], load.rank)
    bounds = {
        "normal eq.": compiled(jax.vmap(normal_equations, axes), *data).run,
        "read once": compiled(lambda x, y: x.sum() + y.sum(), *data).run,
    }
    times = race({"ours": ours.run} | rivals | bounds, rounds)
    times = {who: taken * scaled.get(who, 1) for who, taken in times.items()}
    ratio = min(times[peer] for peer in rivals) / times["ours"]
    row = {"workload": name} | {who: milliseconds(t) for who, t in times.items()}
    row["ratio"] = f"{ratio:.2f}"
    row["target"] = verdict(ratio, load.target if on_cpu else GPU_TARGET)
    if factor > 1 and not load.shared_x:
        over = times["vmap lstsq"] / times["ours"]
        row["over lstsq"] = f"{over:.1f} of {verdict(over, GPU_OVER_LSTSQ)}"
        if load.rows < 500:
            reads = times["ours"] / times["read once"]
            row["reads"] = f"{reads:.1f}" + ("" if reads <= GPU_OVER_READING else " MISSED")
    row["compile s"] = f"{ours.compile_seconds:.1f}"
    row["memory/input"] = f"{ours.working_bytes / (x.nbytes + y.nbytes):.2f}"
    return row, ratio


def batched(dtype: np.dtype, rounds: int) -> None:
    results = {
        name: _batched_row(name, load, dtype, rounds) for name, load in (CORE | SHARED).items()
    }
    mean = statistics.geometric_mean(results[name][1] for name in CORE)
    summary = {"workload": "geometric mean", "ratio": f"{mean:.2f}"}
    summary["target"] = verdict(mean, GEOMETRIC_MEAN_TARGET)
    rows = [row for row, _ in results.values()]
    print_table(f"fit, {dtype}, ms", [*rows[: len(CORE)], summary, *rows[len(CORE) :]])


def neighbours(dtype: np.dtype, rounds: int) -> None:
    rows = [_batched_row(*item, dtype, rounds)[0] for item in NEIGHBOURS.items()]
    print_table(f"fit on neighbouring shapes, {dtype}, ms", rows)


def gradient(dtype: np.dtype, rounds: int) -> None:
    def value_and_grad(function: Any) -> Any:
        return jax.vmap(jax.value_and_grad(lambda x, y: function(x, y)[3], (0, 1)))

    rows = []
    for name in ("tiny", "small", "medium"):
        data = jax.device_put(CORE[name].draw(dtype))
        ours, peer = (compiled(value_and_grad(f), *data) for f in (job, jax_lstsq))
        for got, expected in zip(ours.run()[1], peer.run()[1], strict=True):
            error = np.abs(got - expected).max((1, 2)) / np.abs(expected).max((1, 2))
            assert np.median(error) < np.finfo(dtype).eps ** 0.5, name
        forward = compiled(jax.vmap(job), *data)
        runs = {"ours": ours.run, "vmap lstsq": peer.run, "forward": forward.run}
        times = race(runs, rounds)
        ratio = times["vmap lstsq"] / times["ours"]
        row = {"workload": name} | {who: milliseconds(t) for who, t in times.items()}
        row |= {"ratio": f"{ratio:.2f}", "target": verdict(ratio, GRADIENT_TARGET)}
        row["over forward (at most 4)"] = f"{times['ours'] / times['forward']:.2f}"
        rows.append(row | {"compile s": f"{ours.compile_seconds:.1f}"})
    print_table(f"value and gradient of nll in x and y, {dtype}, ms", rows)


def eager(dtype: np.dtype, rounds: int) -> None:
    load = Workload(1, 100, 5, 5, target=1)
    x, y = load.draw(dtype)
    a, b = jax.device_put((x[0], y[0]))
    runs = {
        "ours": lambda: jax.block_until_ready(job(a, b)),
        "jax.numpy": lambda: jax.block_until_ready(jax_lstsq(a, b)),
    }
    jax.clear_caches()
    first = seconds(runs["ours"])
    for who, run in runs.items():
        check_answers(who, [part[None] for part in run()], x, y, load.rank)
    times = race(runs, rounds)
    ratio = times["jax.numpy"] / times["ours"]
    row = {who: milliseconds(t) for who, t in times.items()}
    row |= {"ratio": f"{ratio:.2f}", "target": verdict(ratio, load.target)}
    print_table(
        f"one un-jitted call at N = 100, {dtype}, ms",
        [row | {"first call s (under 3)": f"{first:.1f}"}],
    )


TABLES = {"fit": batched, "neighbours": neighbours, "gradient": gradient, "eager": eager}
