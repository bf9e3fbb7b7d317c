"""Batched total least squares beside stacked SVDs, and the Frisch scheme beside cvxpy."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsingreg import eiv

from .timing import compiled, milliseconds, print_table, race, verdict

TLS_TARGET = 2
FRISCH_TARGET = 10
# Systems, N, n, p.
TLS_SHAPES = {
    "line": (65536, 16, 1, 1),
    "tiny": (65536, 16, 3, 2),
    "one response": (8192, 100, 4, 1),
    "small": (8192, 100, 5, 5),
    "medium": (256, 500, 16, 8),
}
FRISCH_PROBLEMS = 1000
FRISCH_SIZES = (5, 10, 20)
# A loop's time is proportional to its length, so cvxpy gets a sample of the batch.
CVXPY_PROBLEMS = 100
SHIFTS = (0.3, 0.1, 0.03, 0.01, 0.003)


def tls_by_svd(xp: Any, x: Any, y: Any) -> Any:
    n = x.shape[-1]
    relations = xp.linalg.svd(xp.concatenate([x, y], axis=-1), full_matrices=False)[2][..., n:, :]
    return -xp.linalg.solve(relations[..., n:], relations[..., :n])


def _tls_row(name: str, dtype: np.dtype, rounds: int) -> dict[str, str]:
    systems, rows, n, p = TLS_SHAPES[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((systems, rows, n))
    y = x @ rng.standard_normal((systems, n, p))
    x, y = ((a + 0.1 * rng.standard_normal(a.shape)).astype(dtype) for a in (x, y))
    data = jax.device_put((x, y))
    ours = compiled(jax.vmap(lambda x, y: eiv.tls(x, y).coef), *data)
    peers = {
        "stacked NumPy": lambda: tls_by_svd(np, x, y),
        "vmap SVD": compiled(jax.vmap(lambda x, y: tls_by_svd(jnp, x, y)), *data).run,
    }
    for who, run in peers.items():
        error = np.abs(ours.run() - run()).max()
        assert error < 1e4 * np.finfo(dtype).eps, f"{name}: differs from {who} by {error}"
    times = race({"ours": ours.run} | peers, rounds)
    ratio = min(times[peer] for peer in peers) / times["ours"]
    row = {"workload": name, "systems, N, n, p": ", ".join(map(str, TLS_SHAPES[name]))}
    row |= {who: milliseconds(taken) for who, taken in times.items()}
    row |= {"ratio": f"{ratio:.2f}", "target": verdict(ratio, TLS_TARGET)}
    return row | {"compile s": f"{ours.compile_seconds:.1f}"}


def total_least_squares(dtype: np.dtype, rounds: int) -> None:
    print_table(f"tls, {dtype}, ms", [_tls_row(name, dtype, rounds) for name in TLS_SHAPES])


def _planted(rng: np.random.Generator, n: int) -> tuple[np.ndarray, int]:
    """A factor model of rank under n/2 in units spread over 1e±3, and its corank."""
    loadings = rng.standard_normal((n, rng.integers(1, (n + 1) // 2)))
    units = 10 ** rng.uniform(-3, 3, n)
    cov = loadings @ loadings.T + np.diag(rng.uniform(0.1, 1, n))
    return cov * np.outer(units, units), n - loadings.shape[1]


def cvxpy_bounds(n: int) -> Callable[[np.ndarray], tuple[int, int]]:
    """The same method and early exit, with one problem that cvxpy compiles once."""
    import cvxpy

    noise = cvxpy.Variable(n, nonneg=True)
    scaled, weights = cvxpy.Parameter((n, n), symmetric=True), cvxpy.Parameter(n)
    problem = cvxpy.Problem(cvxpy.Maximize(weights @ noise), [scaled - cvxpy.diag(noise) >> 0])
    near_one = 1 - 1e-5

    def bounds(cov: np.ndarray) -> tuple[int, int]:
        units = np.sqrt(np.diag(np.linalg.inv(cov)))
        cov = cov * np.outer(units, units)
        precision = np.linalg.inv(cov)
        lower, upper = 1, (np.linalg.eigvalsh(precision) > near_one).sum()
        scaled.value, weights.value = cov, np.ones(n)
        for stage, shift in enumerate((*SHIFTS, SHIFTS[-1])):
            with warnings.catch_warnings(action="ignore"):
                optimum = problem.solve(cvxpy.CLARABEL)
            if stage == 0:
                upper = min(upper, int(optimum / near_one))
            root = np.sqrt(np.maximum(noise.value, 0))
            shares = np.linalg.eigvalsh(precision * np.outer(root, root))
            lower = max(lower, (shares > near_one).sum())
            if lower >= upper:
                break
            weights.value = np.diag(np.linalg.inv((1 + shift) * cov - np.diag(noise.value)))
        return lower, upper

    return bounds


def _frisch_row(n: int, dtype: np.dtype, rounds: int) -> dict[str, str]:
    rng = np.random.default_rng(0)
    covs, coranks = map(
        np.array, zip(*(_planted(rng, n) for _ in range(FRISCH_PROBLEMS)), strict=True)
    )
    ours = compiled(jax.vmap(eiv.frisch), jax.device_put(covs.astype(dtype)))
    one = cvxpy_bounds(n)

    def loop() -> np.ndarray:
        return np.array([one(cov) for cov in covs[:CVXPY_PROBLEMS]])

    result = ours.run()
    found = {"ours": np.c_[result.corank_lower, result.corank_upper], "cvxpy": loop()}
    closed = {who: (a == coranks[: len(a), None]).all(1).mean() for who, a in found.items()}
    assert (found["ours"][:, 1] >= coranks).all(), f"n = {n}: an upper bound is wrong"
    assert min(closed.values()) > 0.9, f"n = {n}: {closed}"
    times = race({"ours": ours.run, "cvxpy": loop}, rounds)
    times["cvxpy"] *= FRISCH_PROBLEMS / CVXPY_PROBLEMS
    ratio = times["cvxpy"] / times["ours"]
    row = {"n": str(n)} | {who: milliseconds(taken) for who, taken in times.items()}
    row |= {"ratio": f"{ratio:.1f}", "target": verdict(ratio, FRISCH_TARGET)}
    row |= {f"closed, {who}": f"{share:.1%}" for who, share in closed.items()}
    return row | {"compile s": f"{ours.compile_seconds:.1f}"}


def frisch(dtype: np.dtype, rounds: int) -> None:
    print_table(
        f"{FRISCH_PROBLEMS} Frisch problems, {dtype}, ms (cvxpy scaled up from {CVXPY_PROBLEMS})",
        [_frisch_row(n, dtype, rounds) for n in FRISCH_SIZES],
    )


TABLES = {"tls": total_least_squares, "frisch": frisch}
