"""The worked examples and identities of Kuntz and Rawlings, as corrected."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsingreg as jsr

from .helpers import close, member, system

X9 = np.array([[1, 0, 1, 0], [0, 1, 0, 1]]).T
Y9 = np.array([[2, 1, 0, 1], [0, 1, 0, 1]]).T
COEF9 = np.array([[1.0, 1], [0, 1]])


def test_example_2_zero_regressor():
    fit = jsr.fit([0, 0, 0], [1, -1, 2])
    assert (fit.coef, fit.x_rank, abs(fit.coef_null_space)) == (0, 0, 1)
    close(fit.cov, 2)
    close(fit.nll, 5.2965363705, 1e-10)


def test_example_3():
    one = jsr.fit([1], [2])
    close(one.coef, 2)
    assert (one.cov, one.rank, one.status) == (0, 0, jsr.Status.TOO_FEW_SAMPLES)
    two = jsr.fit([1, 1], [2, 0])
    close([two.coef, two.cov], 1)
    close(two.nll, 1 + np.log(2 * np.pi))
    assert two.ok


def test_example_9():
    fit = jsr.fit(X9, Y9)
    close(fit.coef, COEF9)
    close(fit.residuals(X9, Y9).T, [[1, 0, -1, 0], [0, 0, 0, 0]])
    close(fit.cov, np.diag([0.5, 0]))
    assert (fit.rank, fit.cov[1, 1], fit.status) == (1, 0, 0)
    for value in (fit.nll, *(jsr.nll(fit.coef, c, X9, Y9) for c in (fit.cov, fit.noise))):
        close(value, 2 + 2 * np.log(np.pi))


def test_example_9_is_unbounded_at_rank_2():
    values = [jsr.nll(COEF9, np.diag([0.5, e]), X9, Y9) for e in (1e-2, 1e-102)]
    close(values, [-1.2451264675, -1.2451264675 - 200 * np.log(10)], 1e-12)


@pytest.mark.parametrize("angle", [1e-5, 0.3, 1.5])
def test_example_9_has_no_likelihood_on_another_support(angle):
    u = np.array([np.cos(angle), np.sin(angle)])
    assert jsr.nll(COEF9, np.cos(angle) ** 2 / 2 * np.outer(u, u), X9, Y9) == np.inf


def test_proposition_5():
    normal = jsr.SingularNormal([0, 0], np.ones((2, 2)))
    close(normal.log_prob([1, 1]), -(1 + np.log(4 * np.pi)) / 2)
    assert normal.log_prob([1, 0]) == -np.inf


def test_proposition_7():
    normal = jsr.SingularMatrixNormal(0, np.diag([4, 0]), np.diag([9, 1, 0]))
    close(normal.log_prob([[6, 2, 0], [0, 0, 0]]), -1 - np.log(24 * np.pi))


def test_lemma_14():
    fit = jsr.fit([[1, 0], [1, 0]], [[2, 1], [0, 1]])
    close(fit.coef, [[1, 0], [1, 0]])
    close(np.abs(fit.coef_null_space), [[0, 1], [0, 0]])


def test_second_system_of_section_6():
    rng = np.random.default_rng(0)
    u, v = rng.standard_normal((2, 12, 3000))
    state, y = np.zeros((2, 3000)), []
    for k in range(12):
        y.append(state[0] + v[k])
        state = [0.9 * y[k] + state[1], 0.1 * y[k] + u[k]]
    y = np.array(y)
    now, last, before = slice(2, None), slice(1, -1), slice(None, -2)
    x = np.stack([y[last], u[last], y[before], u[before], u[now]]).T
    targets = np.stack([y[now], u[now], y[last], u[last], y[now]]).T
    fits = member(jax.vmap(jsr.fit)(x, targets), ...)
    assert (fits.rank == 1).all()
    close(fits.coef[:, 0], fits.coef[:, 4])
    close(fits.coef[:, 1:4] - np.eye(5)[[4, 0, 1]], 0)
    g = np.array([1, 0, 0, 0, 1])
    close(fits.cov / fits.cov[:, :1, :1] - np.outer(g, g), 0)
    assert (fits.cov[:, 1:4] == 0).all()


@given(st.integers(0, 2**32), st.integers(0, 5), st.integers(0, 4))
def test_identities_for_any_input(seed, x_rank, true_rank):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((7, x_rank)) @ rng.standard_normal((x_rank, 5))
    true_coef, basis = (rng.standard_normal((4, 5)), np.linalg.qr(rng.normal(size=(4, 4)))[0])
    y = x @ true_coef.T + rng.standard_normal((7, true_rank)) @ basis[:true_rank]
    fit = member(jsr.fit(x, y), ...)
    residuals = y - x @ fit.coef.T

    close(residuals.T @ x, 0, 1e-11)
    assert (fit.x_rank, fit.rank) == (x_rank, min(true_rank, 7 - x_rank))
    assert np.linalg.matrix_rank(np.hstack([x, y]), rtol=1e-11) == fit.x_rank + fit.rank
    close(fit.cov_factor @ fit.cov_factor.T, fit.cov)
    assert not fit.cov_factor[:, fit.rank :].any()
    inverse = np.linalg.pinv(fit.cov, rtol=1e-13)
    close(np.trace(inverse @ residuals.T @ residuals), 7 * fit.rank, 1e-7)
    shifted = fit.coef + rng.standard_normal((4, 5)) @ fit.coef_null_space
    close(jsr.nll(shifted, fit.noise, x, y) - fit.nll, 0, 1e-8)
    close(basis[true_rank:] @ residuals.T, 0, 1e-11)
    close(basis[true_rank:] @ (fit.coef - true_coef) @ x.T, 0, 1e-11)


def test_mean_of_the_covariance():
    rng = np.random.default_rng(0)
    x, factor = rng.standard_normal((8, 3)), rng.standard_normal((3, 2))
    ys = rng.standard_normal((20_000, 8, 2)) @ factor.T
    fits = jax.vmap(jsr.fit, (None, 0))(x, ys)
    assert (fits.rank == 2).all()
    close(fits.cov.mean(0), 5 / 8 * factor @ factor.T, 0.015)


def test_rank_above_the_data_is_flagged():
    fit = jsr.fit(*system(0, 20, 2, 3, 1), rank=2)
    assert (fit.rank, fit.status) == (1, jsr.Status.RANK_UNSUPPORTED)
