import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxsingreg as jsr

from .helpers import close, system
from .reference import reference_fit

KEY = jax.random.key(0)


def test_unequal_variances():
    normal = jsr.SingularNormal([0, 0], np.diag([1e6, 1e-6]))
    close(normal.log_prob([1e3, 1e-3]), -1 - np.log(2 * np.pi))


@pytest.mark.parametrize("size", [1e-12, 1e-3, 1, 1e12])
def test_support_test_has_no_scale(size):
    normal = jsr.SingularNormal([0, 0], size**2 * np.array([[1, 2], [2, 4]]))
    on, off = size * np.array([[1, 2], [2, -1]])
    close(normal.log_prob(on), -(1 + np.log(10 * np.pi)) / 2 - np.log(size))
    assert normal.log_prob(off) == -np.inf
    close(normal.distance(on + off), size * np.sqrt(5))


def test_a_factor_is_sharper_than_a_covariance():
    factor = np.array([[1, 0], [1, 1e-10]])
    assert jsr.SingularNormal.from_factor(0, factor).rank == 2
    assert jsr.SingularNormal(0, factor @ factor.T).rank == 1
    assert jsr.SingularNormal.from_factor(0, factor[:, :1]).log_prob([1, 1 + 1e-10]) == -np.inf


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@given(
    st.integers(0, 2**32), st.integers(0, 6), st.sampled_from([0, 1, 6]), st.sampled_from([0, 1e6])
)
def test_rank_pdet_and_own_samples_in_any_units(dtype, seed, rank, decades, offset):
    rng = np.random.default_rng(seed)
    rows = rng.integers(-9, 10, (30, rank)) @ rng.integers(-1, 2, (rank, 6))
    units = 10 ** rng.uniform(-decades, decades, 6)
    expected = reference_fit(np.zeros((30, 1)), rows, [1], units)
    mean, factor = (offset * units).astype(dtype), (rows * units).T / 30**0.5
    eps = np.finfo(dtype).eps
    for normal in (
        jsr.SingularNormal(mean, (factor @ factor.T).astype(dtype)),
        jsr.SingularNormal.from_factor(mean, factor.astype(dtype)),
    ):
        assert normal.rank == expected.rank
        close(float(normal.entropy()) - expected.nll / 30, 0, 2000 * eps)
        assert np.isfinite(normal.log_prob(normal.sample(KEY, 200))).all()


def test_density_and_draws_agree_with_scipy():
    rng = np.random.default_rng(0)
    mean, factor = rng.standard_normal(4), rng.standard_normal((4, 2))
    cov = factor @ factor.T
    expected = stats.multivariate_normal(mean, cov, allow_singular=True)
    for normal in (jsr.SingularNormal(mean, cov), jsr.SingularNormal.from_factor(mean, factor)):
        draws = normal.sample(KEY, (200, 200))
        close(normal.log_prob(draws), expected.logpdf(draws))
        close(normal.entropy(), expected.entropy())
        close(np.cov(draws.reshape(-1, 4).T), cov, 0.02)
    tiny = jsr.SingularNormal.from_factor(np.ones(4), 1e-6 * factor)
    assert np.isfinite(tiny.log_prob(tiny.sample(KEY, (200, 200)))).all()


def test_point_mass():
    normal = jsr.SingularNormal.from_factor([1, 2], np.zeros((2, 0)))
    assert normal.log_prob([[1, 2], [1, 2.001]]).tolist() == [0, -np.inf]
    assert normal.sample(KEY).tolist() == [1, 2]


def test_matrix_normal_is_the_normal_of_the_kronecker_product():
    rng = np.random.default_rng(0)
    mean, left, right = (rng.standard_normal(shape) for shape in ((3, 4), (3, 2), (4, 3)))
    row_cov, col_cov = left @ left.T, right @ right.T
    normal = jsr.SingularMatrixNormal(mean, row_cov, col_cov)
    draws = np.asarray(normal.sample(KEY, 40_000))
    flat, cov = draws.reshape(-1, 12), np.kron(row_cov, col_cov)
    expected = stats.multivariate_normal(mean.ravel(), cov, allow_singular=True)
    assert normal.rank == 6
    close(normal.log_prob(draws), expected.logpdf(flat), 1e-10)
    close(np.cov(flat.T), cov, 0.02)
    for nudge in (left @ rng.normal(size=(2, 4)), rng.normal(size=(3, 3)) @ right.T):
        assert normal.log_prob(draws[0] + 1e-3 * nudge) == -np.inf


def test_logpdet_keeps_the_largest_eigenvalues():
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((4, 4)))[0]
    cov = basis * [5, 3, 1e-3, 0] @ basis.T
    values = [jsr.logpdet(cov, rank=rank) for rank in range(5)]
    close(values, np.log([1, 5, 15, 0.015, 0.015]))


def test_large_covariance():
    factor = np.random.default_rng(0).standard_normal((300, 200))
    close(jsr.logpdet(factor @ factor.T), np.linalg.slogdet(factor.T @ factor)[1])


def test_nll_agrees_with_scipy_away_from_the_estimate():
    x, y = system(0, 20, 2, 4, 2)
    fit = jsr.fit(x, y)
    rng = np.random.default_rng(1)
    factor = fit.support @ rng.standard_normal((4, 2))
    coef, shift = fit.coef + factor @ rng.standard_normal((2, 2)), factor[:, 0]
    density = stats.multivariate_normal(shift, factor @ factor.T, allow_singular=True)
    expected = -density.logpdf(y - x @ coef.T).sum()
    close(jsr.nll(coef, factor @ factor.T, x, y, intercept=shift), expected)
    close(jsr.nll(coef, jsr.SingularNormal.from_factor(shift, factor), x, y), expected)
    jittered = factor @ factor.T + 1e-3 * fit.relations.T @ fit.relations
    close(jsr.nll(coef, jittered, x, y, intercept=shift, rank=2), expected, 1e-10)
    assert jsr.nll(coef + 1e-9, fit.noise, x, y) == np.inf


@pytest.mark.parametrize(
    ("cov", "message"),
    [
        ([[1, 2], [2, 1]], "not positive semidefinite"),
        ([[1e6, 0], [0, -1e-6]], "not positive semidefinite"),
        ([[0, 1], [1, 0]], "not positive semidefinite"),
        ([[0, 1e-3], [1e-3, 1]], "not positive semidefinite"),
        ([[1, 0.5], [0.4, 1]], r"not symmetric: \[0, 1\]"),
        ([[1, 0], [0, np.nan]], "row 1, column 1"),
    ],
)
def test_bad_covariance_raises_on_the_host_and_is_nan_in_jax(cov, message):
    with pytest.raises(ValueError, match=message):
        jsr.SingularNormal([0, 0], cov)
    cov = jnp.asarray(cov)
    assert np.isnan(jsr.logpdet(cov))
    assert np.isnan(jsr.SingularNormal([0, 0], cov).log_prob([0, 0]))
    assert np.isnan(jsr.nll([[0], [0]], cov, [1], [[0, 0]]))


def test_rounding_is_not_bad_input():
    close(jsr.logpdet([[1, 1 + 4e-16], [1 - 4e-16, 1]]), np.log(2))
    close(jsr.logpdet([[2, 1e-17], [0, -1e-17]]), np.log(2))


def test_bad_arguments():
    x, y = system(0, 20, 2, 4, 2)
    with pytest.raises(TypeError, match="boolean"):
        jsr.nll(np.ones((4, 2)), np.eye(4), x, y, intercept=True)
    with pytest.raises(ValueError, match=r"\(4, 2\)"):
        jsr.nll(np.ones((2, 4)), np.eye(4), x, y)
    with pytest.raises(ValueError, match="2 responses"):
        jsr.nll(np.ones((4, 2)), np.eye(2), x, y)
    with pytest.raises(ValueError, match=r"end in \(2,\)"):
        jsr.SingularNormal(0, np.eye(2)).log_prob([1, 2, 3])


def test_many_points_and_variables_against_scipy():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(70, 45))
    cov, z = factor @ factor.T, rng.normal(size=(2500, 45)) @ factor.T
    expected = stats.multivariate_normal(cov=cov, allow_singular=True).logpdf(z)
    normal = jsr.SingularNormal(0, cov)
    close(normal.log_prob(z), expected, 1e-10)
    spoilt = jnp.asarray(z).at[3, 0].add(1e-3).at[2499, 1].set(np.inf)
    found, back = jax.vjp(normal.log_prob, spoilt)
    for values in (found, normal.log_prob(spoilt)):
        assert (values[3], np.isnan(values[2499])) == (-np.inf, True)
        close(values[4:2499], expected[4:2499], 1e-10)
    close(back(np.ones(2500))[0][4:2499], -z[4:2499] @ np.linalg.pinv(cov, 1e-10), 1e-9)
    weights = np.isin(np.arange(2500), [3, 2499], invert=True)
    value = jsr.nll(np.zeros((70, 0)), normal, z[:, :0], spoilt, weights=weights)
    close(value, -expected[weights].sum(), 1e-10)


def test_a_point_that_overflows_has_no_density():
    normal = jsr.SingularNormal(0, 1e-4 * np.array([[2.0, 1], [1, 2]]))
    z = np.array([[0, 0], [1e308, 1e308]])
    assert normal.log_prob(z)[1] == -np.inf
    assert jsr.nll(np.zeros((2, 0)), normal, z[:, :0], z) == np.inf
