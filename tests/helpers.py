import jax
import numpy as np
from numpy.testing import assert_allclose


def close(actual, expected, tolerance=1e-12):
    """Equal to within `tolerance` of the largest expected entry, or of 1 if all are 0."""
    expected = np.asarray(expected)
    size = np.abs(expected).max(initial=0) or 1
    assert_allclose(actual, expected, rtol=0, atol=tolerance * size, equal_nan=False)


def member(batch, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], batch)


def system(seed, rows, n, p, rank, batch=()):
    """Well conditioned data whose noise has the given rank."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((*batch, rows, n))
    mixing = np.linalg.qr(rng.standard_normal((*batch, p, p)))[0][..., :rank, :]
    noise = rng.standard_normal((*batch, rows, rank)) @ mixing
    return x, x @ rng.standard_normal((*batch, n, p)) + noise


def textbook(x, y, rank):
    """`coef`, `cov` and `nll` from NumPy, for well scaled data."""
    coef = np.linalg.lstsq(x, y, rcond=1e-10)[0].T
    residuals = y - x @ coef.T
    cov = residuals.T @ residuals / len(y)
    eigenvalues = np.linalg.eigvalsh(cov)[::-1][:rank]
    return coef, cov, len(y) / 2 * np.log(2 * np.pi * np.e * eigenvalues).sum()


def same_line(actual, expected, tolerance=1e-12):
    expected = np.asarray(expected) / np.linalg.norm(expected)
    close(np.asarray(actual) * np.sign(np.dot(actual, expected)), expected, tolerance)


def cpu_mesh(*sizes, **options):
    """A mesh of four CPU devices, whatever accelerator is present."""
    return jax.make_mesh(sizes, ("a", "b")[: len(sizes)], devices=jax.devices("cpu"), **options)
