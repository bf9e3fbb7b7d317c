"""Monte Carlo studies and streams, end to end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsingreg as jsr

from .peers import finish, jax_lstsq
from .timing import PeakMemory, milliseconds, print_table, race, seconds, verdict

REPLICATES, ROWS = 10**6, 16
COEF, FACTOR = np.array([[1.0, -2, 0.5], [0, 1, 3]]), np.array([[1.0], [-0.5]])
# The loop is timed on this share of the replicates and scaled up.
LOOP_SHARE = 0.01
HANDWRITTEN_BATCH = 10**4


def _trial(dtype: np.dtype) -> Callable[[jax.Array], Any]:
    coef, noise = COEF.astype(dtype), jsr.SingularNormal.from_factor(0, FACTOR.astype(dtype))

    def trial(key: jax.Array) -> Any:
        x_key, y_key = jax.random.split(key)
        x = jax.random.normal(x_key, (ROWS, 3))
        fit = jsr.fit(x, jsr.simulate(y_key, x, coef, noise))
        return fit.coef, fit.cov, fit.rank == 1

    return trial


def _handwritten() -> Callable[[], Any]:
    def trial(key: jax.Array) -> Any:
        x_key, y_key = jax.random.split(key)
        x = jax.random.normal(x_key, (ROWS, 3))
        with jax.default_matmul_precision("highest"):
            y = x @ COEF.T + jax.random.normal(y_key, (ROWS, 1)) @ FACTOR.T
        coef, cov, rank, _ = jax_lstsq(x, y)
        return coef, cov, rank == 1

    size = HANDWRITTEN_BATCH if jax.default_backend() == "cpu" else REPLICATES

    @jax.jit
    def batch(seed: int) -> Any:
        keys = jax.random.split(jax.random.key(seed), size)
        return [part.mean(0) for part in jax.vmap(trial)(keys)]

    return lambda: [
        np.mean(part, 0) for part in zip(*map(batch, range(REPLICATES // size)), strict=True)
    ]


def _numpy_loop(dtype: np.dtype) -> Any:
    rng, results = np.random.default_rng(0), []
    coef, factor = COEF.astype(dtype), FACTOR.astype(dtype)
    for _ in range(int(REPLICATES * LOOP_SHARE)):
        x = rng.standard_normal((ROWS, 3), dtype)
        y = x @ coef.T + rng.standard_normal((ROWS, 1), dtype) @ factor.T
        results.append(finish(np, np.linalg.lstsq(x, y)[0], x, y))
    coef, cov, rank, _ = map(np.array, zip(*results, strict=True))
    return coef.mean(0), cov.mean(0), (rank == 1).mean()


def _check_study(means: Any) -> None:
    expected = (COEF, FACTOR @ FACTOR.T * (ROWS - 3) / ROWS, 1)
    for got, right in zip(means, expected, strict=True):
        np.testing.assert_allclose(got, right, atol=0.02)


def study(dtype: np.dtype, rounds: int) -> None:
    trial, key = _trial(dtype), jax.random.key(0)
    runs = {
        "ours": lambda: jsr.monte_carlo(trial, key, REPLICATES, reduce=True, progress=False).mean,
        "jit(vmap(lstsq))": _handwritten(),
        "NumPy loop": lambda: _numpy_loop(dtype),
    }
    first = {who: seconds(lambda run=run: _check_study(run())) for who, run in runs.items()}
    times = race(runs, min(rounds, 3), budget=6)
    times["NumPy loop"] /= LOOP_SHARE
    rows = [{"route": "ours", "ms": milliseconds(times["ours"])}]
    for who, target in (("jit(vmap(lstsq))", 2), ("NumPy loop", 10)):
        ratio = times[who] / times["ours"]
        rows.append({"route": who, "ms": milliseconds(times[who]), "ratio": f"{ratio:.1f}"})
        rows[-1]["target"] = verdict(ratio, target)
    for row in rows[:2]:
        row["first call ms"] = milliseconds(first[row["route"]])
    print_table(f"bias and rank recovery over {REPLICATES:,} replicates, {dtype}", rows)


def scaling(dtype: np.dtype, _rounds: int) -> None:
    trial, key = _trial(dtype), jax.random.key(0)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10**6, 3)).astype(dtype)
    y = (x @ COEF.T + rng.standard_normal((10**6, 1)) @ FACTOR.T).astype(dtype)
    chunk = jax.device_put((x, y))

    def replicates(count: int) -> None:
        _check_study(jsr.monte_carlo(trial, key, count, batch_size=10**4, reduce=True).mean)

    def stream(count: int) -> None:
        stats = jsr.SufficientStats.from_data(x[:0], y[:0], intercept=True)
        for index in range(count // len(x)):
            # Shifting both sides keeps the model and makes every chunk new.
            shifted = chunk[0] + index, chunk[1] + index * jnp.asarray(COEF.sum(1), dtype)
            stats = stats.merge(jsr.SufficientStats.from_data(*shifted, intercept=True))
            jax.block_until_ready(stats)
        fit = stats.fit().check()
        assert fit.rank == 1
        np.testing.assert_allclose(fit.coef, COEF, atol=0.02)

    rows = []
    for name, run, count in (("replicates", replicates, 10**6), ("rows", stream, 10**7)):
        run(count)
        for size in (count, 10 * count):
            with PeakMemory() as peak:
                taken = seconds(lambda run=run, size=size: run(size))
            row = {"job": f"{size:,} {name}", "s": f"{taken:.2f}"}
            rows.append(row | {"peak resident MB": f"{peak.bytes / 1e6:.0f}"})
    print_table(f"ten times the work, {dtype}", rows)


TABLES = {"study": study, "scaling": scaling}
