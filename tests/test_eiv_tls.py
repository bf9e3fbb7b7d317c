import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import odrpack
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from jaxsingreg import eiv

from .helpers import close, member

ROWS = 40
seeds = st.integers(0, 2**32 - 1)


def noisy(seed, n=2, p=2, batch=()):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((*batch, ROWS, n))
    data = np.concatenate([x, x @ rng.standard_normal((*batch, n, p))], axis=-1)
    return rng, *np.split(data + 0.1 * rng.standard_normal(data.shape), [n], axis=-1)


def by_svd(x, y):
    n = x.shape[-1]
    relations = np.linalg.svd(np.concatenate([x, y], axis=-1))[2][..., n:, :]
    return -np.linalg.solve(relations[..., n:], relations[..., :n])


def by_pencil(x, y, noise_cov):
    """The centred solution from the generalised eigenvectors of the Gram matrix."""
    relations = scipy.linalg.eigh(noise_cov, np.cov(np.hstack([x, y]).T))[1].T[2:]
    return -np.linalg.solve(relations[:, 2:], relations[:, :2])


def with_singular_values(values, vectors, seed=0):
    left = np.random.default_rng(seed).standard_normal((ROWS, 4))
    left = np.linalg.qr(left - left.mean(0))[0]
    return np.hsplit(left * np.array(values) @ vectors, 2)


@pytest.mark.parametrize("kind", ["equal", "unequal", "correlated", "exact column"])
def test_agrees_with_odrpack(kind):
    _, x, y = noisy(0)
    x_cov = np.diag([1.0, 1.0] if kind == "equal" else [0.5, 3.0])
    y_cov = np.diag([1.0, 1.0] if kind == "equal" else [2.0, 0.7])
    if kind == "correlated":
        x_cov, y_cov = x_cov + 0.4, y_cov - 0.3
    exact = kind == "exact column"
    reference = odrpack.odr_fit(
        lambda x, beta: beta[:4].reshape(2, 2) @ x + beta[4:, None],
        x.T.copy() + 5,
        y.T.copy(),
        np.ones(6),
        weight_x=np.linalg.inv(x_cov),
        weight_y=np.linalg.inv(y_cov),
        fix_x=np.array([exact, False]),
        diff_scheme="central",
        sstol=1e-15,
        partol=1e-15,
        maxit=200,
    )
    noise_cov = scipy.linalg.block_diag(x_cov, y_cov)
    noise_cov[0, 0] *= not exact
    result = eiv.tls(x + 5, y, noise_cov=None if kind == "equal" else noise_cov, intercept=True)
    close(np.r_[result.coef.ravel(), result.intercept], reference.beta, 1e-7)


@given(seeds, st.integers(2, 4))
def test_any_noise_covariance_in_any_units(seed, rank):
    rng, x, y = noisy(seed)
    factor = (np.eye(4) + rng.uniform(-0.3, 0.3, (4, 4)))[:, -rank:]
    noise_cov, units = factor @ factor.T, 10 ** rng.uniform(-12, 12, 4)
    scaled = noise_cov * np.outer(units, units)
    result = eiv.tls(x * units[:2], y * units[2:], noise_cov=scaled, intercept=True).check()
    close(result.coef * units[None, :2] / units[2:, None], by_pencil(x, y, noise_cov), 1e-9)


@given(seeds)
def test_exact_columns(seed):
    rng, x, y = noisy(seed)
    plain = np.linalg.lstsq(np.c_[x, np.ones(ROWS)], y)[0].T
    result = eiv.tls(x, y, noise_cov=[0, 0, 1, 5], intercept=True)
    close(np.c_[result.coef, result.intercept], plain)
    variances = rng.uniform(0.5, 2, 4) * (np.arange(4) != rng.integers(4))
    result = eiv.tls(x, y, noise_cov=variances, intercept=True)
    close(result.coef, by_pencil(x, y, np.diag(variances)), 1e-9)
    for factor in (1e-60, 1e60):
        close(eiv.tls(x, y, noise_cov=factor * variances, intercept=True).coef, result.coef, 1e-10)


@given(seeds)
def test_equal_noise_in_wild_units(seed):
    rng, x, y = noisy(seed)
    units = np.sort(10 ** rng.uniform(-12, 12, 4))[::-1]
    x, y = x * units[:2], y * units[2:]
    with mpmath.workdps(120):
        data = mpmath.matrix(np.hstack([x, y]))
        vectors = mpmath.eigsy(data.T * data)[1]
        coef = np.array((-vectors[:2, :2] * vectors[2:, :2] ** -1).T.tolist(), float)
    standard = units[None, :2] / units[2:, None]
    close(eiv.tls(x, y).check().coef * standard, coef * standard, 1e-11)


def test_digits_that_a_gram_matrix_would_lose():
    rng, x, _ = noisy(1)
    x[:, 1] = x[:, 0] + 1e-9 * x[:, 1]
    coef = rng.standard_normal((2, 2))
    close(eiv.tls(x, x @ coef.T).check().coef, coef, 1e-5)
    steps = np.c_[np.arange(ROWS), np.arange(ROWS) % 7]
    result = eiv.tls(1.7e9 + 60 * steps, 3 + steps / 2, intercept=True).check()
    close(result.coef, np.eye(2) / 120)


def test_no_solution_and_many_are_flagged():
    none, many = eiv.Status.NO_SOLUTION, eiv.Status.NOT_UNIQUE
    for seed in range(30):
        rng, x, y = noisy(seed)
        vectors = np.linalg.qr(rng.standard_normal((4, 4)))[0]
        # Its weakest direction lies within x.
        weak = np.linalg.qr(np.c_[np.r_[rng.random(2), 0, 0], vectors[:, 1:]])[0].T[::-1]
        collinear = x[:, :1] * [1, 3]
        for data, noise_cov, flag in (
            (with_singular_values([4, 3, 2, 1], weak, seed), None, none),
            (with_singular_values([4, 2, 2, 1], vectors, seed), None, many),
            (with_singular_values([3, 3, 1, 1], vectors, seed), None, 0),
            (with_singular_values([4, 2 + 1e-9, 2, 1], vectors, seed), None, 0),
            ((collinear, y), None, none),
            ((collinear, collinear @ vectors[:2, :2]), None, many),
            ((0 * x, 0 * y), None, many),
            ((collinear, y), [0, 0, 1, 1], many),
            ((x, y), [0, 0, 0, 1], none),
            ((x, np.c_[x @ [1, 2], y[:, 1]]), [0, 0, 0, 1], 0),
            ((x, np.c_[x @ [1, 2], y[:, 1]]), [0, 0, 0, 1e60], 0),
        ):
            result = eiv.tls(*data, noise_cov=noise_cov, intercept=True)
            assert result.status == flag
            assert np.isnan(result.coef).all() if flag else np.isfinite(result.coef).all()
    with pytest.raises(ValueError, match="cannot be solved for y"):
        eiv.tls(collinear, y).check()


def test_fewer_rows_than_columns():
    assert eiv.tls([[1, 2]], [3]).status == eiv.Status.NOT_UNIQUE


def test_many_columns():
    _, x, y = noisy(2, 15, 5)
    close(eiv.tls(x, y).coef, by_svd(x, y), 1e-11)


def test_a_float32_batch(x64_off):
    _, x, y = noisy(3, 4, 3, batch=(32,))
    y[1] *= 1e-3
    expected = by_svd(x, y)
    x[2, 5, 0], x[3, :, 0] = np.inf, x[3, :, 1]
    batch = jax.jit(jax.vmap(eiv.tls))(jnp.asarray(x), jnp.asarray(y))
    assert batch.coef.dtype == np.float32
    assert batch.status.tolist() == [0, 0, eiv.Status.INVALID, eiv.Status.NO_SOLUTION] + [0] * 28
    assert np.isnan(member(batch, [2, 3]).coef).all()
    for index in np.flatnonzero(batch.ok):
        close(member(batch, index).coef, expected[index], 1e-5)


def test_frames_and_lists_get_float64(x64_off):
    _, x, y = noisy(4)
    result = eiv.tls(pd.DataFrame(x), y.tolist())
    close(result.coef, by_svd(x, y))
    assert isinstance(result.coef, np.ndarray)
    assert not result.intercept.any()
    assert "coef=" in repr(result)


@pytest.mark.parametrize(
    ("noise_cov", "message"),
    [
        (np.eye(2), r"must be \(4, 4\)"),
        ([1, 1, -1, 1], "negative variance"),
        (np.ones((4, 4)) - np.eye(4) / 2, "not positive semidefinite"),
        ([1, 1, np.nan, 1], "nan at entry 2"),
    ],
)
def test_a_bad_noise_covariance(noise_cov, message):
    _, x, y = noisy(5)
    with pytest.raises(ValueError, match=message):
        eiv.tls(x, y, noise_cov=noise_cov)
    if len(noise_cov) == 4:
        result = eiv.tls(x, y, noise_cov=jnp.asarray(noise_cov, float), intercept=True)
        assert result.status == eiv.Status.INVALID


@pytest.mark.parametrize("variances", [[1.0, 1, 1, 1], [0.0, 1, 2, 3]])
def test_two_derivatives_with_tied_singular_values(variances):
    rng = np.random.default_rng(6)
    x, y = with_singular_values([3, 3, 1, 1], np.linalg.qr(rng.standard_normal((4, 4)))[0])
    start = (x + 1, y, np.array(variances))
    direction = (*rng.standard_normal((2, ROWS, 2)) / 4, start[2] * rng.standard_normal(4))

    def reference(t):
        x, y, variances = (a + t * b for a, b in zip(start, direction, strict=True))
        coef = by_pencil(x, y, np.diag(variances))
        return coef[0, 1] + (y.mean(0) - coef @ x.mean(0))[1]

    gradient, product = _gradient_and_hessian_product(start, direction)
    slope, curvature = (sum(map(np.vdot, each, direction)) for each in (gradient, product))
    close(slope, (reference(1e-6) - reference(-1e-6)) / 2e-6, 1e-7)
    close(curvature, (reference(1e-4) - 2 * reference(0) + reference(-1e-4)) / 1e-8, 1e-5)


@jax.jit
def _gradient_and_hessian_product(start, direction):
    def score(x, y, variances):
        result = eiv.tls(x, y, noise_cov=variances, intercept=True)
        return result.coef[0, 1] + result.intercept[1]

    return jax.jvp(jax.grad(score, (0, 1, 2)), start, direction)
