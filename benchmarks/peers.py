"""What a user would write instead. Each returns `(coef, cov, rank, nll)` for a batch."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .timing import compiled


def finish(xp: Any, solution: Any, x: Any, y: Any) -> tuple[Any, ...]:
    """Residuals, `eigvalsh` and the likelihood, in any array library."""
    residuals = y - x @ solution
    cov = residuals.mT @ residuals / y.shape[-2]
    eigenvalues = xp.linalg.eigvalsh(cov)
    kept = eigenvalues > eigenvalues[..., -1:] * float(xp.finfo(y.dtype).eps) ** 0.5
    logs = xp.log(xp.where(kept, 2 * math.pi * math.e * eigenvalues, 1.0))
    return solution.mT, cov, kept.sum(-1), y.shape[-2] / 2 * logs.sum(-1)


def jax_lstsq(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    with jax.default_matmul_precision("highest"):
        return finish(jnp, jnp.linalg.lstsq(x, y)[0], x, y)


def normal_equations(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    """A bound, not a peer: it fails on collinear regressors."""
    with jax.default_matmul_precision("highest"):
        factor = jax.scipy.linalg.cho_factor(x.T @ x)
        return finish(jnp, jax.scipy.linalg.cho_solve(factor, x.T @ y), x, y)


def numpy_loop(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    pairs = zip(np.broadcast_to(x, (len(y), *x.shape[-2:])), y, strict=True)
    return finish(np, np.stack([np.linalg.lstsq(a, b)[0] for a, b in pairs]), x, y)


def peers(x: np.ndarray, y: np.ndarray) -> dict[str, Callable[[], Any]]:
    """Every route at hand that survives collinear regressors, ready to run."""
    axes = (None if x.ndim == 2 else 0, 0)
    on_gpu = jax.default_backend() == "gpu"
    found = {"vmap lstsq": compiled(jax.vmap(jax_lstsq, axes), *jax.device_put((x, y))).run}
    if not on_gpu:
        found["NumPy pinv"] = lambda: finish(np, np.linalg.pinv(x) @ y, x, y)
        found["NumPy loop"] = lambda: numpy_loop(x, y)
    if importlib.util.find_spec("torch"):
        found["PyTorch"] = _torch(x, y, on_gpu)
    if on_gpu and importlib.util.find_spec("cupy"):
        found["CuPy"] = _cupy(x, y)
    return found


def _torch(x: np.ndarray, y: np.ndarray, on_gpu: bool) -> Callable[[], Any]:
    import torch

    on_gpu = on_gpu and torch.cuda.is_available()
    a, b = (torch.as_tensor(v, device="cuda" if on_gpu else "cpu") for v in (x, y))

    def run() -> Any:
        # On CUDA, lstsq assumes full rank.
        if on_gpu or a.ndim == 2:
            solution = torch.linalg.pinv(a) @ b
        else:
            solution = torch.linalg.lstsq(a, b).solution
        answer = finish(torch, solution, a, b)
        if on_gpu:
            torch.cuda.synchronize()
        return answer

    return run


def _cupy(x: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    import cupy

    a, b = cupy.asarray(x), cupy.asarray(y)

    def run() -> Any:
        answer = finish(cupy, cupy.linalg.pinv(a) @ b, a, b)
        cupy.cuda.Device().synchronize()
        return answer

    return run
