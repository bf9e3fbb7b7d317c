"""Maximum likelihood under restrictions across equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxsingreg as jsr

from .demand import berndt_wood, blanciforti, homogeneity, iterated_sur, symmetry
from .helpers import close, member

# Six rows, of which adding-up makes three repeat the others.
THEORY = np.vstack([homogeneity(3, 3, 3), symmetry(3, 3)])
SLOPES = np.array([[2, -1, -1], [-1, 3, -2], [-1, -2, 3]]) / 10


def demand(seed, batch=()):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*batch, 20, 3))
    parts = x @ SLOPES[:2].T + rng.normal(0, 0.2, (*batch, 20, 2)) @ [[1, 0.7], [0, 1]]
    return x, np.concatenate([parts, 1 - parts.sum(-1, keepdims=True)], axis=-1)


def without_last_equation(x, y):
    restrictions = np.vstack([homogeneity(2, 3, 3), symmetry(2, 3)])
    return iterated_sur(x - x.mean(0), (y - y.mean(0))[:, :2], restrictions, 0)


@given(st.integers(0, 10**6), st.sampled_from([0, 3, 12]))
def test_equals_iterated_sur_without_the_redundant_equation(seed, decades):
    x, y = demand(seed)
    x_units, y_units = 10 ** np.random.default_rng(seed).uniform(-decades, decades, (2, 3))
    units = np.outer(y_units, 1 / x_units)
    fit = jsr.fit_restricted(x * x_units, y * y_units, THEORY / units.ravel(), intercept=True)
    coef, cov, spread = without_last_equation(x, y)
    assert (fit.lr_test.df, fit.status, fit.rank, fit.converged) == (3, 0, 2, True)
    close((fit.coef / units)[:2], coef, 1e-9)
    close(THEORY @ (fit.coef / units).ravel(), np.zeros(6))
    close((fit.cov / np.outer(y_units, y_units))[:2, :2], cov, 1e-9)
    close((fit.stderr() / units)[:2].ravel(), np.sqrt(np.diag(spread) * 20 / 17.5), 1e-8)
    free = np.cov(sm.OLS(y[:, :2], sm.add_constant(x)).fit().resid.T, ddof=0)
    ratio = 20 * np.log(np.linalg.det(cov) / np.linalg.det(free))
    close(fit.lr_test.statistic, ratio, 1e-9)
    close(fit.lr_test.pvalue, stats.chi2.sf(ratio, 3), 1e-8)


@given(st.integers(0, 10**6))
def test_restrictions_that_are_far_from_true(seed):
    x, y = demand(seed)
    y += x @ np.array([[0, 3, -3], [-3, 0, 3], [3, -3, 0]])
    fit = jsr.fit_restricted(x, y, THEORY, intercept=True)
    assert fit.converged
    # The score along each symmetric, homogeneous direction vanishes.
    residuals = np.asarray(fit.residuals(x, y))
    score = np.linalg.pinv(residuals.T @ residuals, 1e-12) @ residuals.T @ x
    for contrast in ([1, -1, 0], [1, 0, -1], [0, 1, -1]):
        assert abs(contrast @ score @ contrast) < 1e-9
    assert (
        np.linalg.det(fit.cov[:2, :2]) <= np.linalg.det(without_last_equation(x, y)[1]) * 1.000001
    )


def test_the_likelihood_is_that_of_the_estimates():
    x, y = demand(0)
    fit = jsr.fit_restricted(x, y, THEORY, intercept=True)
    residuals = fit.residuals(x, y)
    close(fit.cov, residuals.T @ residuals / 20)
    close(
        fit.nll,
        -stats.multivariate_normal(cov=fit.cov, allow_singular=True).logpdf(residuals).sum(),
    )
    close(jsr.compare(fit, fit.unrestricted).aic, fit.lr_test.statistic - 6)


def test_leaving_out_a_regressor_is_the_smaller_fit():
    x, y = demand(1)
    fit = jsr.fit_restricted(x, y, np.tile(np.kron(np.eye(3), [0, 0, 1]), (2, 1)), intercept=True)
    for j, response in enumerate(y.T):
        ols = sm.OLS(response, sm.add_constant(x[:, :2])).fit()
        close(np.append(fit.intercept[j], fit.coef[j]), [*ols.params, 0])
        close(np.append(fit.intercept_stderr()[j], fit.stderr()[j, :2]), ols.bse)
    assert (fit.stderr()[:, 2] == 0).all()
    assert fit.lr_test.df == 2


def test_restrictions_that_choose_among_collinear_regressors_are_free():
    y = demand(2)[1]
    levels = np.eye(3)[np.arange(20) % 3]
    sums = homogeneity(3, 3, 3)
    fit = jsr.fit_restricted(levels, y, np.vstack([sums[:2], np.zeros((4, 9))]), intercept=True)
    assert (fit.lr_test.df, fit.lr_test.pvalue, fit.status) == (0, 1, 0)
    ols = sm.OLS(y[:, 0], sm.add_constant(levels[:, :2] - levels[:, 2:])).fit()
    close([fit.intercept[0], *fit.coef[0, :2]], ols.params)
    close([fit.intercept_stderr()[0], *fit.stderr()[0, :2]], ols.bse)
    assert np.isnan(fit.stderr()[2]).all()

    baseline = np.vstack([np.kron(np.eye(3), [1, 0, 0]), np.kron(np.eye(3), [0, 1, 0])])
    merged = jsr.fit_restricted(levels, y, baseline, intercept=True)
    ols = sm.OLS(y[:, 2], sm.add_constant(levels[:, 2])).fit()
    assert merged.lr_test.df == 2
    close([merged.intercept[2], *merged.coef[2]], [ols.params[0], 0, 0, ols.params[1]])
    close(merged.stderr()[2], [0, 0, ols.bse[1]])


@pytest.mark.parametrize(
    ("restrictions", "values"), [(THEORY, [1e-9, 0, 0, 0, 0, 0]), (THEORY[[0] * 6], np.arange(6))]
)
def test_contradictions(restrictions, values):
    x, y = demand(0)
    with pytest.raises(ValueError, match="CONTRADICTORY"):
        jsr.fit_restricted(x, y, restrictions, values, intercept=True)
    fit = jsr.fit_restricted(jnp.asarray(x), y, restrictions, values, intercept=True)
    assert (fit.status, fit.lr_test.pvalue) == (jsr.Status.CONTRADICTORY, 0)
    assert np.isnan(fit.coef).all()


def test_a_batch_in_float32_with_a_failed_member():
    x, y = (a.astype(np.float32) for a in demand(3, (40,)))
    y[7, 0, 0] = np.nan
    fits = jax.jit(jax.vmap(lambda x, y: jsr.fit_restricted(x, y, THEORY, intercept=True)))(x, y)
    assert fits.status.tolist() == [jsr.Status.NONFINITE * (i == 7) for i in range(40)]
    assert np.isnan(member(fits, 7).coef).all()
    for i in (0, 39):
        coef, _, spread = without_last_equation(x[i].astype(float), y[i].astype(float))
        close(fits.coef[i, :2], coef, 1e-5)
        close(fits.stderr()[i, :2].ravel(), np.sqrt(np.diag(spread) * 20 / 17.5), 1e-4)


def test_the_corrected_ratio_matches_wilks_exact_test():
    x, y = demand(6)
    fit = jsr.fit_restricted(x, y, np.tile(homogeneity(3, 3, 3), (2, 1)), intercept=True)
    exact = jsr.linear_hypothesis(fit.unrestricted, [1, 1, 1]).wilks
    close(fit.lr_test.statistic, -20 * np.log(exact.statistic))
    # At rank 2 and one restriction on each equation, Bartlett's factor is exact.
    close(fit.lr_test.corrected_pvalue, exact.pvalue)


def test_gradient():
    x, y = demand(4)
    dx, dy = (a - b for a, b in zip(demand(5), (x, y), strict=True))

    def outputs(fit):
        return jnp.stack([fit.coef[0, 1], fit.cov[0, 2], fit.nll, fit.lr_test.pvalue])

    def along(t):
        return outputs(jsr.fit_restricted(x + t * dx, y + t * dy, THEORY, intercept=True))

    np.testing.assert_allclose(
        jax.jit(jax.jacrev(along))(0.0), (along(1e-5) - along(-1e-5)) / 2e-5, 1e-5
    )


@pytest.mark.parametrize("option", [{"resolution": 1e-5}, {"rank": 3}])
def test_berndt_wood_with_every_equation_and_price(option):
    x, y = berndt_wood()
    if "resolution" in option:
        y = y.copy()
        y[11, 3] -= 0.0002  # the typing error of 1958
    theory = np.vstack([homogeneity(4, 4, 4), symmetry(4, 4)])
    fit = jsr.fit_restricted(x, y, theory, intercept=True, **option)
    assert (fit.rank, fit.lr_test.df, fit.status) == (3, 6, 0)
    close(theory @ fit.coef.ravel(), np.zeros(10))
    # The ML estimates without the materials equation; rounding moves them by this much.
    slopes = [0.0294833, -0.0000471, -0.0106754, 0.0754329, -0.0047563, 0.0183387]
    np.testing.assert_allclose(fit.coef[np.triu_indices(3)], slopes, atol=3e-5)
    np.testing.assert_allclose(fit.intercept[:3], [0.0568925, 0.2534380, 0.0444100], atol=1e-5)


def test_blanciforti_likelihood_ratios(reference_data):
    x, y = blanciforti(reference_data)
    theory = np.vstack([homogeneity(4, 5, 4), symmetry(4, 5)])
    # R's log-likelihoods of three equations, printed as whole numbers.
    for rows, df, published in ((theory * (np.arange(10) < 4)[:, None], 3, 355), (theory, 6, 353)):
        fit = jsr.fit_restricted(x, y, rows, intercept=True, resolution=1e-3)
        assert (fit.lr_test.df, fit.status) == (df, 0)
        assert abs(365.0087 - fit.lr_test.statistic / 2 - published) < 1
        close(rows @ fit.coef.ravel(), np.zeros(10))
