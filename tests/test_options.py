"""Weights, `rank`, `resolution`, `rtol` and the flags."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsingreg as jsr

from .helpers import close, same_line, system, textbook

ROWS = 24


@given(
    st.lists(st.integers(0, 3), min_size=ROWS, max_size=ROWS),
    st.sampled_from([1, 1e-30, 1 / ROWS, 1e30]),
)
def test_weights_repeat_rows_whatever_their_scale(counts, unit):
    x, y = system(0, ROWS, 2, 3, 2)
    counts = np.array(counts) + (np.arange(ROWS) < 6)
    design = np.column_stack([x, np.ones(ROWS)])
    coef, cov, nll = textbook(design.repeat(counts, 0), y.repeat(counts, 0), 2)
    x[counts == 0], y[counts == 0] = np.nan, np.inf
    fit = jsr.fit(x, y, weights=counts * unit, intercept=True)
    assert (fit.rank, fit.x_rank, fit.status) == (2, 3, 0)
    close(np.column_stack([fit.coef, fit.intercept]), coef)
    close(fit.cov, cov)
    close([fit.nobs / unit, fit.nll / unit], [counts.sum(), nll])
    again = jsr.nll(fit.coef, fit.noise, x, y, intercept=fit.intercept, weights=counts * unit)
    close(again, fit.nll)


@pytest.mark.parametrize(("rows", "x_rank", "rank"), [(1, 1, 0), (2, 2, 0), (4, 3, 1)])
def test_limits_count_rows_not_weight(rows, x_rank, rank):
    weights = 100.0 * (np.arange(ROWS) < rows)
    fit = jsr.fit(*system(0, ROWS, 2, 3, 2), weights=weights, intercept=True)
    assert (fit.x_rank, fit.rank, fit.status) == (x_rank, rank, jsr.Status.TOO_FEW_SAMPLES)


def test_weights_in_the_blocked_path():
    x, y = system(0, 40_003, 12, 3, 2)
    counts = np.random.default_rng(0).integers(0, 3, len(x)) * (np.arange(len(x)) > 3000)
    x, y = x + 10, y - 10
    expected = textbook(np.column_stack([x, counts**0]).repeat(counts, 0), y.repeat(counts, 0), 2)
    x[counts == 0] = np.nan
    fit = jsr.fit(x, y, weights=counts, intercept=True)
    coef = np.column_stack([fit.coef, fit.intercept])
    for actual, right in zip((coef, fit.cov, fit.nll), expected, strict=True):
        close(actual, right)


@pytest.mark.parametrize("rank", range(4))
def test_rank_drops_the_weakest_against_each_spread(rank):
    x, y = system(1, ROWS, 2, 3, 3)
    y = (y + 50) * [1e6, 1, 1e-3]
    coef, cov, _ = textbook(np.column_stack([x, np.ones(ROWS)]), y, 3)
    scale = np.outer(y.std(0), y.std(0))
    values, vectors = np.linalg.eigh(cov / scale)
    factor = (vectors * np.sqrt(values))[:, 3 - rank :]
    fit = jsr.fit(x, y, rank=rank, intercept=True)
    assert (fit.rank, fit.status) == (rank, 0)
    close(fit.coef, coef[:, :2])
    close(np.asarray(fit.cov) / scale, factor @ factor.T)
    sizes = np.linalg.svd(factor * y.std(0)[:, None], compute_uv=False)
    close(fit.nll, ROWS / 2 * np.log(2 * np.pi * np.e * sizes**2).sum(), 1e-9)


def test_rank_can_be_mapped():
    x, y = system(1, ROWS, 2, 3, 2)
    fits = jax.vmap(lambda rank: jsr.fit(x, y, rank=rank))(np.arange(4))
    assert fits.rank.tolist() == [0, 1, 2, 2]
    assert fits.ok.tolist() == [True, True, True, False]


@pytest.mark.parametrize("steps", [[1e-3] * 4, [1e-2, 1e-4, 0, 1e-3]])
def test_resolution_tells_rounding_from_noise(steps):
    x, y = system(2, 200, 2, 3, 3)
    y = np.column_stack([y, -y.sum(1)])
    y = np.where(steps, np.round(y / np.where(steps, steps, 1)) * steps, y)
    plain, fit = jsr.fit(x, y), jsr.fit(x, y, resolution=steps)
    assert (plain.rank, fit.rank, fit.status) == (4, 3, 0)
    assert fit.spectrum[2] > 1 > fit.spectrum[3] > 0.3
    same_line(fit.relations[0], [1, 1, 1, 1], 1e-3)
    close(fit.coef, plain.coef)
    assert jsr.nll(fit.coef, fit.noise, x, y) == np.inf
    close(jsr.nll(fit.coef, fit.noise, x, y, resolution=steps), fit.nll, 1e-4)
    y[7, 0] += 10 * max(steps)
    assert jsr.nll(fit.coef, fit.noise, x, y, resolution=steps) == np.inf


def test_rtol_replaces_the_cutoff():
    x, y = system(3, ROWS, 2, 3, 2)
    nudge = 1e-8 * np.random.default_rng(0).standard_normal((ROWS, 4))
    x, y = np.column_stack([x, x[:, 0] + nudge[:, 0]]), y + nudge[:, 1:]
    loose, strict = (jsr.fit(x, y, rtol=rtol) for rtol in (1e-6, 0))
    assert (loose.x_rank, loose.rank, loose.status) == (2, 2, 0)
    assert (strict.x_rank, strict.rank) == (3, 3)
    close(loose.coef[:, 0], loose.coef[:, 2], 1e-7)


@pytest.mark.parametrize("side", [0, 1])
def test_direction_near_the_cutoff_is_flagged(side):
    data = list(system(4, ROWS, 2, 2, 2))
    nudge = np.random.default_rng(0).standard_normal(ROWS)
    data[side][:, 1] = data[side][:, 0] + 3e-14 * nudge
    fit = jsr.fit(*data)
    assert fit.status & jsr.Status.NEAR_CUTOFF
    with pytest.raises(ValueError, match=r"NEAR_CUTOFF: .* float64"):
        fit.check()


@pytest.mark.parametrize(
    "bad", [{"rank": -1}, {"resolution": np.nan}, {"resolution": -1.0}, {"rtol": np.nan}]
)
def test_bad_traced_options_give_nan_and_a_flag(bad):
    x, y = system(0, 12, 2, 3, 2)
    fit = _fit_with(x, y, {"rank": 2, "resolution": 0.0, "rtol": 1e-12} | bad)
    assert fit.status == jsr.Status.NONFINITE
    assert np.isnan(fit.coef).all()


@jax.jit
def _fit_with(x, y, options):
    return jsr.fit(x, y, **options)


def test_bad_traced_options_give_no_likelihood():
    values = jax.jit(
        lambda step, rank: (
            jsr.nll([[1.0]], [[1.0]], [1, 1], [2, 0], resolution=step),
            jsr.logpdet([[1.0]], rank=rank),
        )
    )(np.nan, -1)
    assert np.isnan(values).all()


def test_a_covariance_that_underflows_is_flagged():
    x, y = system(0, 12, 2, 3, 2)
    assert _fit_with(x, y * 1e-170, {"rank": 2, "resolution": 0.0, "rtol": 1e-12}).status == 1
