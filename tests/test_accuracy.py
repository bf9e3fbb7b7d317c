"""Every path through the estimator against the high-precision reference."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxsingreg as jsr

from .helpers import close, member, system, textbook
from .reference import reference_fit

pytestmark = pytest.mark.optimised

# batch, N, n, p, intercept
PATHS = {
    "single": (None, 30, 4, 5, False),
    "single, tiny": (None, 25, 3, 3, True),
    "lanes": (16, 14, 3, 3, True),
    "lanes, LAPACK reduction": (17, 121, 5, 6, False),
    "blocked": (None, 3001, 3, 4, True),
    "wide": (None, 6, 9, 3, True),
}


def planted(data, rows, n, p, intercept, dtype):
    """Integer data of drawn ranks, with zero, repeated and summed columns."""
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32), label="seed"))
    x_rank, rank = (data.draw(st.integers(0, n), label="x rank"), data.draw(st.integers(0, p)))
    density = data.draw(st.sampled_from([0.4, 1.0]), label="density")

    def mixing(*shape):
        return rng.integers(-2, 3, shape) * (rng.random(shape) < density)

    x = rng.integers(-9, 10, (rows, x_rank)) @ mixing(x_rank, n)
    y = x @ mixing(n, p) + rng.integers(-9, 10, (rows, rank)) @ mixing(rank, p)
    if intercept:
        offset = data.draw(st.sampled_from([0, 100, 10**6 if dtype == "float64" else 30]))
        x, y = x + offset * mixing(n), y + offset * mixing(p)
    decades = data.draw(st.sampled_from([0, 1, 12 if dtype == "float64" else 6]))
    x_units, y_units = (10 ** rng.uniform(-decades, decades, size) for size in (n, p))
    return x, y, x_units, y_units


def assert_matches_reference(run, data, rows, n, p, intercept, dtype):
    x, y, x_units, y_units = planted(data, rows, n, p, intercept, dtype)
    expected = reference_fit(x, y, x_units, y_units, intercept)
    x, y = (x * x_units).astype(dtype), (y * y_units).astype(dtype)
    fit = run(x, y)
    assume(dtype == "float64" or not fit.status & jsr.Status.NEAR_CUTOFF)

    assert fit.coef.dtype == dtype
    assert (fit.rank, fit.x_rank) == (expected.rank, expected.x_rank)
    short = expected.rank == rows - expected.x_rank < p
    assert fit.status == (jsr.Status.TOO_FEW_SAMPLES if short else 0)

    # Errors are measured in units of the terms that cancel in a residual.
    eps = np.finfo(dtype).eps
    x, y = x.astype(float), y.astype(float)
    terms = np.abs(y).max(0) + np.abs(expected.coef) @ np.abs(x).max(0) + 1e-300
    fitted = x @ fit.coef.T.astype(float) + fit.intercept
    assert (np.abs(fitted - expected.fitted) <= 100 * eps * terms).all()
    spread = np.sqrt(np.abs(np.diag(expected.cov)))
    bound = 30 * eps * (np.outer(spread, terms) + np.outer(terms, spread))
    assert (np.abs(fit.cov - expected.cov) <= bound + (eps * np.outer(terms, terms)) * eps).all()
    np.testing.assert_array_equal(fit.cov, fit.cov.T)
    assert (fit.cov[spread < 1e-40] == 0).all()

    # What depends on units loses digits in proportion to the weakest direction.
    weakest = 1 / (16 * fit.spectrum[: fit.rank].min(initial=1 / (16 * eps)))
    weakest += eps * (terms / np.where(spread > 1e-40, spread, np.inf)).max()
    close(fit.nll / rows - expected.nll / rows, 0, 300 * weakest)
    close(fit.support @ fit.support.T, expected.projector, 300 * weakest)
    close(fit.relations.T @ fit.relations + expected.projector, np.eye(p), 300 * weakest)
    null = np.asarray(fit.coef_null_space)
    # The reference has not seen the rounding of x, which an offset magnifies.
    magnified = (np.abs(x).max(0) / np.where(np.ptp(x, 0) > 0, np.ptp(x, 0), np.inf)).max()
    tolerance = eps**0.6 + 300 * eps * magnified
    close(null.T @ null + expected.x_projector, np.eye(n), tolerance)
    error = np.abs(fit.coef - expected.coef) @ np.abs(x).max(0)
    assert (error <= tolerance * terms).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("path", PATHS)
@given(data=st.data())
def test_fit_matches_reference(path, dtype, data):
    batch, rows, n, p, intercept = PATHS[path]
    fit = functools.partial(jsr.fit, intercept=intercept)

    def run(x, y):
        if batch is None:
            return member(fit(x, y), ...)
        xs, ys = (a.astype(dtype) for a in system(0, rows, n, p, 1, (batch,)))
        xs[5], ys[5] = x, y
        return member(jax.vmap(fit)(xs, ys), 5)

    assert_matches_reference(run, data, rows, n, p, intercept, dtype)


@pytest.fixture(scope="class")
def device_branches():
    def take_default(*args, default, **_):
        return default(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", take_default)
        yield


@pytest.mark.usefixtures("device_branches")
class TestDevicePath:
    """What a GPU or TPU would run, on shapes that nothing else has compiled."""

    @given(data=st.data())
    def test_matches_reference(self, data):
        def run(x, y):
            return member(jsr.fit(x, y, intercept=True), ...)

        assert_matches_reference(run, data, 1501, 4, 5, True, "float32")


def test_hundreds_of_collinear_columns():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 298)) @ rng.standard_normal((298, 300))
    y = x[:, :120] + rng.standard_normal((900, 60)) @ rng.standard_normal((60, 120))
    fit = jsr.fit(x, y)
    assert (fit.x_rank, fit.rank, fit.status) == (298, 60, 0)
    for actual, expected in zip((fit.coef, fit.cov, fit.nll), textbook(x, y, 60), strict=True):
        close(actual, expected, 1e-10)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_no_wrong_rank_in_100_000_draws_of_the_first_system(dtype):
    rng = np.random.default_rng(0)
    inputs, noise = rng.standard_normal((2, 100_000, 10, 1)).astype(dtype)
    a, b = np.array([[0.9, 1], [0, 0]], dtype), np.array([0, 1], dtype)
    states = [rng.standard_normal((100_000, 2)).astype(dtype)]
    for k in range(10):
        states.append(states[-1] @ a.T + inputs[:, k] * b + noise[:, k])
    states = np.stack(states, 1)
    fits = member(jax.vmap(jsr.fit)(np.dstack([states[:, :-1], inputs]), states[:, 1:]), ...)

    right = (fits.rank == 1) & (fits.x_rank == 3)
    assert right.all() if dtype == "float64" else (right | ~fits.ok).all()
    assert fits.ok.mean() > 0.999
    tolerance = 2000 * np.finfo(dtype).eps
    close(fits.coef[:, 0] - fits.coef[:, 1] - [0.9, 1, -1], 0, tolerance)
    close(fits.cov / fits.cov[:, :1, :1], 1, tolerance)
    assert abs(fits.cov.mean() - 0.7) < 0.02


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_wide_designs_with_empty_columns(seed, rank):
    rng = np.random.default_rng(seed)
    x, y = np.zeros((6, 9)), rng.normal(size=(6, 3))
    x[:, rng.choice(9, rank + 1, replace=False)] = rng.normal(size=(6, rank)) @ rng.normal(
        size=(rank, rank + 1)
    )
    fit = jsr.fit(x, y, intercept=True)
    assert fit.x_rank == rank + 1
    close(fit.coef.T, np.linalg.pinv(x - x.mean(0), 1e-11) @ y, 1e-8)
