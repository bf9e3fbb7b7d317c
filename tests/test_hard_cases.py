"""Small inputs on which common tools go wrong."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsingreg as jsr

from .helpers import close, member, same_line, system, textbook
from .reference import reference_fit


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.usefixtures("x64_off")
@pytest.mark.parametrize("intercept", [False, True])
def test_timestamps(intercept):
    k = np.arange(50)
    x = np.column_stack([np.ones(50), 1.7e9 + 60 * k])
    fit = jsr.fit(x[:, int(intercept) :], 3 + k / 2, intercept=intercept)
    assert (fit.x_rank, fit.rank, fit.status) == (2, 0, 0)
    close(fit.coef[0, -1], 1 / 120, 1e-15 if intercept else 1e-9)


def test_units():
    g = normal(100, 2)
    assert_allclose(jsr.fit(g * [1e7, 1], g.sum(1)).coef, [[1e-7, 1]], 1e-14)


@pytest.mark.optimised
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_squares_beyond_the_range_of_float32(unit):
    x, y = system(0, 12, 2, 2, 1, (16,))
    fits = jax.vmap(jsr.fit)((x * unit).astype("f4"), y.astype("f4"))
    coef, cov, _ = textbook(x[3], y[3], 1)
    close(np.asarray(fits.coef[3], float) * unit, coef, 1e-5)
    close(fits.cov[3], cov, 1e-5)
    assert jax.vmap(jsr.fit)(x.astype("f4"), (y * 1e30).astype("f4")).status.all()


@pytest.mark.optimised
def test_cutoff_does_not_grow_with_rows():
    g = normal(200_000, 2)
    fit = jsr.fit((g * [100, 1]).astype("f4"), g.sum(1).astype("f4"))
    assert (fit.rank, fit.status) == (0, 0)
    assert_allclose(fit.coef, [[0.01, 1]], 2e-6)


def test_calendar_years_in_float32():
    k = np.arange(30)
    fit = jsr.fit(np.column_stack([k**0, 1990 + k]).astype("f4"), (3 + k / 2).astype("f4"))
    assert_allclose(fit.coef, [[-992, 0.5]], 5e-4)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("rows", "dtype"), [(100, "f8"), (2000, "f8"), (2000, "f4"), (50_001, "f4")]
)
def test_dummy_trap(rows, dtype):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 3, (2_000_000 // max(rows, 4000), rows))
    levels[::2].sort()
    x = np.dstack([np.ones(levels.shape), np.eye(3)[levels]]).astype(dtype)
    y = (levels + 1 + rng.standard_normal(levels.shape) / 100).astype(dtype)
    fits = jax.vmap(jsr.fit)(x, y)
    assert (fits.x_rank == 3).all()
    assert fits.ok.all()
    close(np.asarray(fits.coef) - [1.5, -0.5, 0.5, 1.5], 0, 0.01)


def test_centring_hides_no_collinearity():
    t = np.random.default_rng(0).random(200)
    y = t + normal(200) / 10
    fit = jsr.fit(np.column_stack([t, t + 1000]), y, intercept=True)
    assert fit.x_rank == 2
    close(fit.coef, np.polyfit(t, y, 1)[0] / 2, 1e-11)


def test_collinear_as_typed():
    x = [[1, 0.1, 0.3], [1, 0.2, 0.6], [1, 0.7, 2.1], [1, 0.9, 2.7]]
    close(jsr.fit(x, [1, 2, 3, 5]).coef, [[0.7597765, 0.4189944, 1.2569832]], 1e-7)


def test_sum_among_the_responses():
    z = normal(101, 2).cumsum(0)
    z = np.column_stack([z, z.sum(1)])
    fit = jsr.fit(z[:-1], z[1:])
    assert (fit.rank, fit.x_rank) == (2, 2)
    same_line(fit.relations[0], [1, 1, -1])
    close(fit.nll, textbook(z[:-1], z[1:], 2)[2])


def test_too_few_samples():
    fit = jsr.fit(*system(0, 10, 9, 4, 4))
    assert (fit.rank, fit.x_rank, fit.status) == (1, 9, jsr.Status.TOO_FEW_SAMPLES)


def test_one_row_with_an_intercept():
    fit = jsr.fit([1], [2], intercept=True)
    assert (fit.coef, fit.intercept, fit.status) == (0, 2, jsr.Status.TOO_FEW_SAMPLES)


def test_large_mean_in_float32():
    x, noise = np.split(normal(500, 3).astype("f4"), [1], axis=1)
    z = 100 + x + noise / 10
    fit = jsr.fit(x, np.column_stack([z, z.sum(1)]), intercept=True)
    assert (fit.rank, fit.status) == (2, 0)
    assert np.linalg.eigvalsh(np.asarray(fit.cov, float))[0] > -1e-8


@pytest.mark.parametrize("n", [0, 2])
def test_zero_or_no_regressors(n):
    y = normal(9, 2)
    fit = jsr.fit(np.zeros((9, n)), y)
    np.testing.assert_array_equal(fit.coef, np.zeros((2, n)))
    close(fit.cov, y.T @ y / 9)


@pytest.mark.optimised
def test_units_together_with_a_relation():
    a, b, c = np.random.default_rng(0).integers(-99, 99, (3, 40))
    columns, units = np.column_stack([a, 3 * a, b]), np.array([1e12, 1e12, 1e-12])
    as_x = jsr.fit(columns * units, c)
    assert as_x.x_rank == 2
    close(as_x.predict(columns * units), columns @ textbook(columns, c[:, None], 1)[0].T)

    as_y = member(jsr.fit(c, columns * units), ...)
    assert as_y.rank == 2
    same_line(as_y.relations[0], [3, -1, 0])
    expected = reference_fit(c[:, None], columns, [1], units).nll
    refactored = jsr.SingularNormal.from_factor(0, as_y.cov_factor)
    for cov in (as_y.noise, as_y.cov, refactored):
        close(jsr.nll(as_y.coef, cov, c, columns * units), expected)
    close(as_y.nll, expected)
