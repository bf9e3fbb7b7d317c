"""Standard errors, intervals, criteria and linear hypotheses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.multivariate.manova import MANOVA

import jaxsingreg as jsr
from jaxsingreg._distributions.tails import f_tail, t_quantile

from .demand import blanciforti
from .helpers import close

TESTS = ("wilks", "pillai", "hotelling", "roy")
# Two slopes, and the third together with the intercept.
L = np.array([[1.0, 0, 0, 0], [0, 1, -1, 0], [0, 0, 1, 2]])


def shares(seed, rows=15, batch=()):
    """Four responses that add to one, on three regressors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(1, 1, (*batch, rows, 3))
    parts = x @ rng.normal(0, 0.3, (3, 3)) + rng.normal(size=x.shape) @ rng.normal(size=(3, 3))
    return x, np.concatenate([parts, 1 - parts.sum(-1, keepdims=True)], axis=-1)


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def table(test):
    rows = [getattr(test, name) for name in TESTS]
    return np.array([[row.statistic, row.df1, row.df2, row.f, row.pvalue] for row in rows])


def manova(x, y, *hypothesis):
    result = MANOVA(y, with_ones(x)).mv_test([("h", *hypothesis)])
    return result.results["h"]["stat"].to_numpy(float)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-5)])
def test_tails_against_scipy(dtype, tolerance):
    chances = [1e-12, 1e-3, 0.05, 0.3, 0.5, 0.99]
    chance, df1, df2 = np.array([*itertools.product(chances, [1, 4, 9], [1, 2.5, 11, 1e3, 1e7])]).T
    f = stats.f.isf(chance, df1, df2).astype(dtype)
    found = jax.jit(f_tail)(f, df1.astype(dtype), df2.astype(dtype))
    np.testing.assert_allclose(found, stats.f.sf(f.astype(float), df1, df2), tolerance)
    level = (1 - np.maximum(chance, 1e-6)).astype(dtype)
    found = jax.jit(jax.vmap(t_quantile))(level, df2.astype(dtype))
    np.testing.assert_allclose(found, stats.t.isf((1 - level.astype(float)) / 2, df2), tolerance)


def test_each_equation_equals_ordinary_least_squares():
    x, y = shares(0)
    fit, new = jsr.fit(x, y, intercept=True), 3 * x[:2]
    for j, response in enumerate(y.T):
        ols = sm.OLS(response, with_ones(x)).fit()
        close(np.append(fit.stderr()[j], fit.intercept_stderr()[j]), ols.bse)
        close(np.append(fit.pvalues()[j], fit.intercept_pvalues()[j]), ols.pvalues, 1e-11)
        close(np.vstack([fit.conf_int(0.9)[j], fit.intercept_conf_int(0.9)[j]]), ols.conf_int(0.1))
        expected = ols.get_prediction(with_ones(new)).conf_int(obs=True)
        close(fit.prediction_interval(new)[:, j], expected)
        close(fit.unbiased_cov[j, j], ols.scale)


def test_criteria_differ_from_a_dropped_equation_by_a_constant():
    x, y = shares(0)
    fit = jsr.fit(x, y, intercept=True)
    residuals = sm.OLS(y[:, :3], with_ones(x)).fit().resid
    dropped = -stats.multivariate_normal(cov=np.cov(residuals.T, ddof=0)).logpdf(residuals).sum()
    close(fit.nll, dropped + 15 / 2 * np.log(4))
    close(fit.aic, 2 * fit.nll + 2 * (12 + 6))
    close(fit.bic, 2 * fit.nll + np.log(15) * (12 + 6))


def test_exact_responses_and_undetermined_coefficients():
    x, y = shares(1)
    x[:, 1] = 3e6 * x[:, 0] + 1e6
    y[:, 0] = 2 * x[:, 2]
    fit = jsr.fit(x, y, intercept=True)
    assert np.isnan(fit.stderr()[:, :2]).all()
    assert np.isnan(fit.intercept_stderr()).all()
    assert (fit.stderr()[0, 2], fit.pvalues()[0, 2]) == (0, 0)
    ols = sm.OLS(y[:, 1], with_ones(x[:, ::2])).fit()
    close(fit.stderr()[1, 2], ols.bse[1])
    intervals = fit.prediction_interval([x[0], x[0] + [1e-6, 0, 0]])
    close(intervals[0, 1], ols.get_prediction(with_ones(x[:1, ::2])).conf_int(obs=True)[0])
    assert np.isnan(intervals[1]).all()
    with pytest.raises(ValueError, match="NOT_ESTIMABLE"):
        jsr.linear_hypothesis(fit, L)
    traced = jsr.linear_hypothesis(fit, jnp.asarray(L))
    assert traced.status == jsr.Status.NOT_ESTIMABLE
    assert np.isnan(traced.wilks.pvalue)


@given(st.integers(0, 10**6), st.integers(0, 3), st.sampled_from([0, 3, 12]))
def test_hypothesis_equals_manova_with_any_equation_dropped(seed, dropped, decades):
    x, y = shares(seed)
    rng = np.random.default_rng(seed)
    x_units, y_units = (10 ** rng.uniform(-decades, decades, size) for size in (3, 4))
    fit = jsr.fit(x * x_units, y * y_units, intercept=True)
    # The shares add to one, so the last row of L adds to two over the equations.
    values = np.outer([0.5] * 4, [0, 0, 1])
    test = jsr.linear_hypothesis(fit, L * [*x_units, 1], C=values * y_units[:, None])
    expected = manova(x, np.delete(y, dropped, 1), L, None, values[1:].T)
    np.testing.assert_allclose(table(test), expected, 1e-6)
    assert (test.rank, test.df, test.status) == (3, 3, 0)


@given(st.integers(0, 10**6))
def test_repeated_rows_and_exact_relations_cost_nothing(seed):
    x, y = shares(seed)
    fit = jsr.fit(x, y, intercept=True)
    contrasts = np.array([[1.0, -1, 0, 0], [0, 0, 1, 0]])
    M = np.vstack([contrasts, [1, 1, 1, 1], contrasts.sum(0) / 3])
    test = jsr.linear_hypothesis(fit, [L[0], L[1], 0.1 * L[0] - L[1]], M)
    np.testing.assert_allclose(table(test), manova(x, y @ contrasts.T, L[:2]), 1e-7)
    assert (test.rank, test.df, test.status) == (2, 2, 0)


def test_contradictions_are_rejected_outright():
    fit = jsr.fit(*shares(0), intercept=True)
    for hypothesis in (
        {"L": L, "C": np.zeros((4, 3))},
        {"L": L, "C": np.outer([0.5 + 1e-9] * 4, [0, 0, 1])},
        {"L": L[[0, 0, 1]], "C": np.outer([1, -1, 0, 0], [1, 2, 0])},
    ):
        test = jsr.linear_hypothesis(fit, **hypothesis)
        assert test.status == jsr.Status.CONTRADICTORY
        assert (table(test)[:, -1] == 0).all()
    only_the_relation = jsr.linear_hypothesis(fit, L, np.ones((4, 4)), np.outer([1] * 4, [0, 0, 2]))
    assert (only_the_relation.rank, only_the_relation.status) == (0, 0)
    assert (table(only_the_relation)[:, -1] == 1).all()


def test_float32_weights_do_not_blur_a_float64_fit():
    x, y = shares(0)
    fit = jsr.fit(x + np.array([1e9, 0, 0]), y, intercept=True)
    rows, values = np.eye(4)[[0, 1, 3]], np.outer([0.25] * 4, [0, 0, 1])
    exact = jsr.linear_hypothesis(fit, rows, C=values)
    single = jsr.linear_hypothesis(fit, rows.astype("f"), C=values.astype("f"))
    assert (single.df, single.status) == (3, 0)
    close(table(single), table(exact))
    blurred = jsr.linear_hypothesis(fit, (rows / 3).astype("f"), C=(values / 3).astype("f"))
    assert int(blurred.status) & jsr.Status.NEAR_CUTOFF


def test_weights_repeat_rows_and_too_few_give_no_test():
    x, y = shares(2)
    weights, values = np.arange(15) % 3, np.outer([0.5] * 4, [0, 0, 1])
    fit = jsr.fit(x, y, intercept=True, weights=weights)
    x2, y2 = x.repeat(weights, 0), y.repeat(weights, 0)
    close(fit.stderr()[0], sm.OLS(y2[:, 0], with_ones(x2)).fit().bse[:3])
    close(
        table(jsr.linear_hypothesis(fit, L, C=values)), manova(x2, y2[:, 1:], L, None, values[1:].T)
    )
    normalised = [jsr.fit(a, y, intercept=True, weights=np.full(15, 1 / 15)) for a in (x, 0 * x)]
    assert np.isnan(normalised[0].stderr()).all()
    assert np.isnan(jsr.compare(*normalised).lr_test.pvalue)
    few = jsr.fit(x, y, intercept=True, weights=np.arange(15) < 6)
    test = jsr.linear_hypothesis(few, L, C=values)
    assert test.status == jsr.Status.TOO_FEW_SAMPLES
    assert np.isnan(test.wilks.pvalue)


@pytest.mark.parametrize("option", [{"resolution": 1e-3}, {"rank": 3}])
def test_blanciforti_homogeneity(reference_data, option):
    x, y = blanciforti(reference_data)
    fit = jsr.fit(x, y, intercept=True, **option)
    published = [0.018163, 0.044278, 0.034465, 0.027121, 0.059988]
    np.testing.assert_allclose(fit.stderr()[0], published, 1e-3)
    test = jsr.linear_hypothesis(fit, [1, 1, 1, 1, 0])
    # Rounding moves the ratio by this much, depending on which equation is dropped.
    each = [manova(x, np.delete(y, j, 1), np.array([[1.0, 1, 1, 1, 0, 0]]))[0, 0] for j in range(4)]
    assert min(each) <= test.wilks.statistic <= max(each)
    assert abs(-31 * np.log(test.wilks.statistic) - 20.6) < 31 * np.ptp(np.log(each))
    assert (test.wilks.df1, test.status) == (3, 0)
    broken = jsr.linear_hypothesis(fit, [1, 1, 1, 1, 0], C=0.1)
    assert broken.status == jsr.Status.CONTRADICTORY


@pytest.mark.optimised
def test_coverage_and_size_over_100_000_systems():
    count = 100_000
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 15, 2))
    parts = 0.7 * x[..., :1] + rng.normal(size=(count, 15, 2)) @ [[1, 0.5], [0, 1]]
    y = np.concatenate([parts, 1 - parts.sum(-1, keepdims=True)], axis=-1)
    truth = np.array([[0.7, 0], [0.7, 0], [-1.4, 0]])

    def trial(x, y):
        fit = jsr.fit(x, y, intercept=True)
        low, high = jnp.unstack(fit.conf_int(), axis=-1)
        test = jsr.linear_hypothesis(fit, np.eye(2), C=truth)
        single = jsr.linear_hypothesis(fit, [0, 1])
        pvalues = [
            test.wilks.pvalue,
            test.hotelling.pvalue,
            single.pillai.pvalue,
            single.roy.pvalue,
        ]
        return jnp.append((truth < low) | (high < truth), jnp.stack(pvalues) < 0.05)

    rates = np.mean(jax.jit(jax.vmap(trial))(x, y), axis=0)
    assert np.abs(rates - 0.05).max() < 3.5 * np.sqrt(0.05 * 0.95 / count)


def test_gradients_of_errors_and_tests():
    x, y = shares(3)
    direction = np.random.default_rng(0).normal(size=15)

    def outputs(t):
        moved = y + t * np.outer(direction, [1, -2, 0, 1])
        fit = jsr.fit(x + t * x[::-1], moved, intercept=True, weights=2 + t * direction)
        test = jsr.linear_hypothesis(fit, L[:2])
        return jnp.stack([fit.conf_int()[3, 1, 0], test.roy.f, test.pillai.pvalue])

    found, outputs = jax.jit(jax.jacrev(outputs))(0.0), jax.jit(outputs)
    np.testing.assert_allclose(found, (outputs(1e-6) - outputs(-1e-6)) / 2e-6, 1e-6)


def test_compare_refuses_different_supports():
    x, y = shares(4)
    full, smaller = (jsr.fit(x * keep, y, intercept=True) for keep in ([1, 1, 1], [1, 1, 0]))
    comparison = jsr.compare(smaller, full)
    expected = -15 * np.log(manova(x, y[:, 1:], np.array([[0.0, 0, 1, 0]]))[0, 0])
    close(comparison.lr_test.statistic, expected)
    close(np.log(comparison.lr_test.pvalue), stats.chi2.logsf(expected, 3))
    close(comparison.aic, expected - 6)
    other_rank = jsr.fit(x, y + np.outer(x[:, 0] ** 2, [1, 0, 0, 0]), intercept=True)
    for other in (
        other_rank,
        jsr.fit(x, y * [1, 1, 1, 2], intercept=True),
        jsr.fit(x, 2 * y, intercept=True),
    ):
        with pytest.raises(ValueError, match="cannot be compared"):
            jsr.compare(full, other)
    traced = jax.jit(jsr.compare)(full, other_rank)
    assert traced.status == jsr.Status.INCOMPARABLE
    assert np.isnan(traced.aic)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.conf_int(95), "level is 95"),
        (lambda fit: jsr.linear_hypothesis(fit, L.T[:, :2]), "n = 3 or n . 1 = 4"),
        (lambda fit: jsr.linear_hypothesis(fit, L, np.ones((4, 2))), "p = 4"),
        (lambda fit: jsr.linear_hypothesis(fit, L, C=np.ones((3, 4))), r"has shape \(4, 3\)"),
        (lambda fit: jsr.linear_hypothesis(fit, [1, np.nan, 0]), "L holds nan"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(jsr.fit(*shares(0), intercept=True))
