"""Time rival implementations fairly on a noisy machine."""

import mmap
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

# Thread pools spin for a while after a call and would slow whoever runs next.
SETTLE_SECONDS = 0.15


class Compiled(NamedTuple):
    run: Callable[[], Any]
    compile_seconds: float
    working_bytes: int


def compiled(function: Callable[..., Any], *args: Any) -> Compiled:
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = program.memory_analysis().temp_size_in_bytes
    return Compiled(lambda: jax.block_until_ready(program(*args)), seconds, memory)


def seconds(run: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


class PeakMemory:
    """Samples the process's resident memory while a block runs. Zero outside Linux."""

    def __enter__(self) -> "PeakMemory":
        self.bytes, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self) -> None:
        statm = Path("/proc/self/statm")
        while statm.exists() and not self._done.wait(0.02):
            self.bytes = max(self.bytes, int(statm.read_text().split()[1]) * mmap.PAGESIZE)

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()


def race(
    rivals: dict[str, Callable[[], Any]], rounds: int, budget: float = 2.0
) -> dict[str, float]:
    """Median seconds of warm rivals, which take turns so that drift hits all alike.

    A rival stops early once it has used `budget` seconds.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    spent = dict.fromkeys(rivals, 0.0)
    for _ in range(rounds):
        for name, run in rivals.items():
            if spent[name] > budget:
                continue
            time.sleep(SETTLE_SECONDS)
            taken = seconds(run)
            spent[name] += taken
            if taken < 0.25:
                # The first call after a pause also wakes the threads.
                taken = seconds(run, repeats=min(max(int(0.05 / taken), 1), 500))
            times[name].append(taken)
    return {name: statistics.median(taken) for name, taken in times.items()}


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """Print rows as a Markdown table."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in cells:
        print("|", " | ".join(map(str.rjust, line, widths)), "|", flush=True)


def milliseconds(taken: float) -> str:
    return f"{taken * 1e3:.3g}" if taken < 1 else f"{taken * 1e3:.0f}"


def verdict(ratio: float, target: float) -> str:
    return f"{target:g}" + ("" if ratio >= target else " MISSED")
