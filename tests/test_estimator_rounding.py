"""`resolution="auto"`: reading the steps, and not taking counts for rounded numbers."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import jaxsingreg as jsr
from jaxsingreg.estimator import detect_resolution

from .helpers import close, same_line
from .test_estimator import fit, shares

NORMAL = np.random.default_rng(0).standard_normal(200)
FLOAT32 = 16 * np.sqrt(3) * np.finfo("float32").eps


def printed(values, form):
    return np.array([float(form % value) for value in values])


def through_text(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False, **options)))


@given(st.integers(0, 2**32), st.integers(-6, 12), st.floats(1, 6), st.integers(20, 2000))
def test_decimal_steps(seed, decimals, digits, rows):
    rng, step = np.random.default_rng(seed), 10.0**-decimals
    values = step * 10**digits * (rng.standard_normal(rows) + rng.choice([0, 30]))
    close(detect_resolution(values.round(decimals)), [step])
    assert detect_resolution(values) == 0


def test_significant_digits():
    values = np.exp(3 * NORMAL)
    errors = printed(values, "%.4g") - values
    steps = 10 ** (np.floor(np.log10(values)) - 3)
    assert (np.abs(errors) <= steps / 2).all()
    close(detect_resolution(printed(values, "%.4g")), [np.sqrt(np.mean(steps**2))])


def test_one_round_maximum_is_no_change_of_step():
    close(detect_resolution(np.r_[100, (50 + 10 * NORMAL[:24]).round(1)]), [0.1])


@pytest.mark.parametrize("form", [None, "%.9g", "%.15g", "%.18e", "%.10f"])
def test_float32_after_text(form):
    frame = pd.DataFrame({"single": NORMAL.astype("float32"), "double": NORMAL})
    frame["decimal"] = NORMAL.round(2).astype("float32")
    steps = detect_resolution(through_text(frame, float_format=form))
    close(steps[0], FLOAT32 * np.sqrt(np.mean(NORMAL**2)), 1e-6)
    assert steps[1] < 1e-8
    close(steps[2], 0.01)


def test_long_decimals_are_not_float32():
    columns = np.column_stack([1.2e7 + 1e5 * NORMAL, 1.7e9 + 1e4 * NORMAL, 1e8 * NORMAL])
    close(detect_resolution(columns.round()), [1, 1, 1])
    close(detect_resolution((1.1e5 + 5e3 * NORMAL).round(2)), [0.01])


@pytest.mark.parametrize(
    "column",
    [
        NORMAL > 0,
        100 * (NORMAL > 0),
        np.digitize(NORMAL, [-1, 0, 0.5, 1]),
        25 * np.digitize(NORMAL, [-1, 0, 0.5, 1]),
        np.where(NORMAL > 1, 99, np.digitize(NORMAL, [-1, 0, 0.5])),
        (3 * NORMAL).round() / 4,
        1947 + np.arange(200) % 40,
        np.delete(1956 + np.arange(65), 34),
        0 * NORMAL,
        0 * NORMAL + 0.1,
        1e300 * NORMAL,
        1e-300 * NORMAL,
    ],
)
def test_exact_columns(column):
    assert detect_resolution(column) == 0


@given(st.integers(0, 2**32), st.integers(25, 500), st.integers(3, 9), st.booleans())
def test_rounding_is_told_from_noise(seed, rows, decimals, noisy):
    x, y = shares(rows, seed)
    y.a += noisy * 8 * 10.0**-decimals * np.random.default_rng(seed + 1).standard_normal(rows)
    model = fit(x, y.round(decimals))
    summary = model.summary()
    assert (model.rank_, summary.relations) == ((4, []) if noisy else (3, ["a + b + c + d = 1"]))
    assert summary.broken == []


@pytest.mark.parametrize("text", [False, True])
def test_a_frame_that_mixes_float32_and_float64(text):
    x, y = shares()
    y = y.astype({"a": "float32", "c": "float32"})
    y = through_text(y) if text else y
    assert fit(x, y, resolution=0).rank_ == (4 if text else 3)
    model = fit(x, y)
    assert model.summary().relations == ["a + b + c + d = 1"]
    same_line(model.relations_[0], [1, 1, 1, 1], 1e-6)


def test_indicators_and_ratings_keep_their_rank():
    x, y = shares(200)
    rating = np.digitize(y.a, y.a.quantile([0.2, 0.4, 0.6, 0.8]))
    again = np.clip(rating + np.rint(NORMAL / 2), 0, 4)
    no_answer = 99 * (x.u > 1)
    y = np.column_stack([NORMAL > 1, y.b > 0.3, *np.maximum([rating, again], no_answer.values)])
    assert fit(x, y, resolution=1).rank_ < 4
    assert fit(x, y).rank_ == 4


def test_no_gap_no_relation():
    x, _ = shares(200)
    noise = np.random.default_rng(1).standard_normal((200, 4)) * [0.3, 0.8, 5, 5]
    y = (20 * x.to_numpy()[:, [0, 1, 2, 2]] + noise).round()
    assert fit(x, y, resolution=1).rank_ == 3
    model = fit(x, y)
    assert model.rank_ == 4
    assert "rounding could leave 3, but the next direction" in str(model.summary())
    assert "count as noise\n  y0 = 20 u " in str(model.summary())


def test_counts_that_often_differ_are_no_relation():
    x, y = shares(200)
    y = (1000 * y).round().assign(d=lambda y: y.a + 3 * (NORMAL > 1.7) - 3 * (NORMAL < -2))
    assert fit(x, y, resolution=1).rank_ == 3
    assert fit(x, y).rank_ == 4


def test_a_trend_is_no_relation_with_the_year():
    x, y = shares(40)
    y = y.assign(c=1947 + np.arange(40), d=np.exp(np.arange(40) / 200))
    assert fit(x, y, resolution=[0, 0, 1, 0]).rank_ == 3
    assert fit(x, y).rank_ == 4


def test_a_calendar_is_no_rounding():
    x, y = shares(500)
    days = pd.to_datetime(np.random.default_rng(0).integers(3000, size=500), unit="D")
    y = y.assign(a=days.year, b=days.month, c=days.day, d=days.to_julian_date() + 0.5)
    assert fit(x, y, resolution=[0, 0, 1, 1]).rank_ == 3
    assert fit(x, y).rank_ == 4


def test_counts_without_a_gap_hide_no_clear_relation():
    x, y = shares(200)
    y = y.assign(b=1 - y.a + x.u, c=(20 * x.v + NORMAL).round()).round(4)
    model = fit(x.round(9), y)
    assert model.summary().relations == ["a + b = u + 1"]
    assert list(model.resolution_) == [1e-4, 1e-4, 0, 1e-4]


def test_small_noise_with_tails_is_no_rounding():
    x, y = shares(200)
    y = y.assign(d=(100 * x.u + 0.2 * NORMAL).round())
    assert fit(x, y, resolution=[0, 0, 0, 1]).rank_ == 3
    model = fit(x, y)
    assert (model.rank_, model.summary().broken) == (4, [])


def test_few_rows_show_no_relation():
    x, y = shares(10)
    assert fit(x, y.round(4), resolution=1e-4).rank_ == 3
    assert fit(x, y.round(4)).rank_ == 4


@pytest.mark.parametrize("parts", [1, 2])
def test_counts_that_differ_by_one_are_no_identity(parts):
    rng = np.random.default_rng(0)
    treated, (p, q) = np.arange(200) % 2, rng.poisson(200, (2, 200))
    total = p + (parts - 1) * q + (rng.random(200) < 0.05 + 0.4 * treated)
    model = fit(treated[:, None], np.column_stack([p, q, total]))
    assert model.rank_ == 3
    assert jsr.linear_hypothesis(model.fit_, [1]).wilks.pvalue < 1e-6


def test_a_response_that_only_rounding_blurs_keeps_its_errors():
    x = np.random.default_rng(0).normal(size=(500, 1)) * 30
    y = np.column_stack([(50 + x).round(), (0.005 * x + x**2 % 1).round(5), NORMAL[:1] * x])
    model = fit(x, y, resolution=[1, 0, 0])
    assert model.rank_ == 1
    ols = sm.OLS(y[:, 0], sm.add_constant(x)).fit()
    close(model.fit_.stderr()[0, 0], ols.bse[1], 1e-9)
    # A tenth of a step, but nine standard errors of the rounding.
    test = jsr.linear_hypothesis(model.fit_, [1], [1, 0, 0], ols.params[1] + 9 * ols.bse[1])
    assert test.wilks.pvalue == 0


def test_float32_columns_keep_their_precision_beside_timestamps():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.dirichlet([5, 5], 200), columns=["a", "b"]).astype("float32")
    model = fit(x.assign(t=17 * 10**8 + np.arange(200)), NORMAL)
    assert model.fit_.x_rank == 3
    assert model.summary().collinear == ["a + b = 1"]


def test_equations_keep_every_digit_that_matters():
    elapsed = np.random.default_rng(0).integers(0, 10**6, 200)
    y = pd.DataFrame({"elapsed": elapsed, "ms": elapsed + 1712345678901})
    assert fit(None, y).summary().relations == ["ms = elapsed + 1712345678901"]
    start = 17 * 10**11 + np.random.default_rng(1).integers(0, 10**9, 200)
    y = pd.DataFrame({"start": start, "span": elapsed // 50, "end": start + elapsed // 50 + 12})
    assert fit(None, y).summary().relations == ["end = start + span + 12"]
