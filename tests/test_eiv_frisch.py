import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from jaxsingreg import eiv

from .helpers import close, member, same_line

EYE, ONES = np.eye(3), np.ones((3, 3))
LARGEST = 20
seeds = st.integers(0, 2**32 - 1)


@jax.jit
def _batched(covs):
    return jax.vmap(eiv.frisch)(covs)


def padded(cov):
    """Unrelated variables, each one more relation, let all sizes share a compilation."""
    return scipy.linalg.block_diag(cov, np.eye(LARGEST - len(cov)))


def wishart(rng, n):
    data = rng.standard_normal((n + 4, n))
    return data.T @ data


def check_certificates(cov, result, slack=1e-11):
    """Verify both bounds from the certificates alone."""
    result = jax.tree.map(np.asarray, result)
    spread = np.sqrt(np.diag(cov))
    square = np.outer(spread, spread)
    correlation, noise, dual = cov / square, result.noise_var / spread**2, result.dual * square
    precision = np.linalg.inv(correlation)
    shares = scipy.linalg.eigvalsh(np.diag(noise), correlation)
    assert noise.min() >= 0
    assert shares[-1] <= 1 + slack
    assert shares[-result.corank_lower] >= 1 - result.tol - slack
    relations = result.relations[: result.corank_lower] * spread
    signal, total = (np.diag(relations @ a @ relations.T) for a in (np.diag(noise), correlation))
    close(signal / total, np.ones(result.corank_lower), result.tol + slack)

    assert np.linalg.eigvalsh(dual)[0] >= -slack * np.abs(dual).max()
    assert (np.diag(dual) >= np.diag(precision) * (1 - slack)).all()
    close(result.dual_value, np.trace(correlation @ dual), slack)
    largest = scipy.linalg.eigvalsh(np.diag(1 / np.diag(precision)), correlation)
    bounds = [(largest >= 1 - result.tol).sum(), np.floor(result.dual_value / (1 - result.tol))]
    if result.sign_positive:
        assert (precision * np.outer(result.signs, result.signs) > 0).all()
        bounds.append(1)
    assert result.corank_lower <= result.corank_upper == min(bounds)


def one_factor(*loadings):
    return np.outer(loadings, loadings) + np.eye(len(loadings))


@pytest.mark.parametrize(
    ("cov", "corank", "noise_var", "dual_value"),
    [
        (EYE + ONES, 2, [1, 1, 1], 9 / 4),
        (one_factor(3, 1, 1), 2, [1, 1, 1], 25 / 12),
        (one_factor(4, 1, 1, 1), 3, [1, 1, 1, 1], 3.05),
        (5 * np.eye(4) - 1, 1, [1, 1, 1, 1], 1.6),
        (4 * EYE - ONES, 1, [1, 1, 1], None),
        ([[3, 1, -2], [1, 3, -2], [-2, -2, 4]], 2, [2, 2, 0], None),
        ([[4, 3, 3], [3, 4, 1], [3, 1, 4]], 1, None, None),
        ([[2, 1, 0], [1, 2, 1], [0, 1, 2]], 1, None, None),
        ([[2, 1, 0], [1, 2, 0], [0, 0, 1]], 2, None, None),
        (np.diag([1, 2, 3]), 3, [1, 2, 3], 3),
    ],
)
def test_worked_examples(cov, corank, noise_var, dual_value):
    result = eiv.frisch(cov)
    assert (result.corank_lower, result.corank_upper, result.closed) == (corank, corank, True)
    assert result.sign_positive == (corank == 1)
    check_certificates(np.array(cov), result)
    if noise_var is not None:
        close(result.noise_var, noise_var, 1e-8)
        close(result.signal, cov - np.diag(noise_var), 1e-8)
    if dual_value is not None:
        close(result.dual_value, dual_value, 1e-8)


def test_two_zeros_leave_a_curve_of_solutions():
    first, second, third = eiv.frisch([[2, 1, 0], [1, 2, 0], [0, 0, 1]]).noise_var
    close([(2 - first) * (2 - second), third], [1, 1])


def test_theorem_2():
    result = eiv.frisch(4 * EYE - ONES)
    relation, noise_var = result.solution([1, 2, 3])
    close(relation, [7 / 4, 2, 9 / 4])
    close(noise_var, [4 / 7, 1, 4 / 3])
    same_line(result.relations[0], [1, 1, 1], 1e-8)
    close(result.coef_bounds(0), [[-2, -0.5], [-2, -0.5]])
    assert "sign_positive=True" in repr(result)
    unbounded = eiv.frisch(EYE + ONES)
    assert np.isnan(unbounded.coef_bounds()).all()
    assert np.isnan(unbounded.solution([1, 1, 1])).all()


@given(seeds)
def test_the_simplex_holds_every_solution(seed):
    rng = np.random.default_rng(seed)
    signs, entries = rng.choice([-1, 1], 4), rng.uniform(0.1, 1, (4, 4))
    cov = np.linalg.inv((entries @ entries.T + np.eye(4)) * np.outer(signs, signs))
    result = eiv.frisch(cov)
    assert result.signs.tolist() == list(signs * signs[0])
    relation, noise_var = result.solution(rng.random(4) * [1, 1, 1, 0])
    close((cov - np.diag(noise_var)) @ relation, 0)
    assert np.linalg.eigvalsh(cov - np.diag(noise_var))[0] > -1e-12
    # Any ratio of variances gives one solution, and a single variance a regression.
    ratios = np.vstack([rng.random((50, 4)) ** 4, np.eye(4)])
    found = np.array([scipy.linalg.eigh(np.diag(ratio), cov)[1][:, -1] for ratio in ratios])
    coef = -found[:, :3] / found[:, 3:]
    close(result.coef_bounds(), np.c_[coef.min(0), coef.max(0)])


@given(seeds)
def test_the_closed_form_for_three_variables(seed):
    for cov in (wishart(np.random.default_rng(seed), 3), one_factor(1, 2, seed % 5 + 1)):
        result, precision = eiv.frisch(cov), np.linalg.inv(cov)
        two = precision[0, 1] * precision[0, 2] * precision[1, 2] <= 0
        assert result.corank_lower == result.corank_upper == (2 if two else 1)
        if two:
            formula = [
                cov[i, i] - cov[i, i - 1] * cov[i, i - 2] / cov[i - 1, i - 2] for i in range(3)
            ]
            close(result.noise_var, formula, 1e-10)


@given(seeds)
def test_the_dual_bound_is_cvxpys_optimum_in_any_units(seed):
    rng = np.random.default_rng(seed)
    cov, units = wishart(rng, 4), 10 ** rng.uniform(-12, 12, 4)
    noise = cvxpy.Variable(4, nonneg=True)
    trace = cvxpy.Maximize(np.diag(np.linalg.inv(cov)) @ noise)
    optimum = cvxpy.Problem(trace, [cov - cvxpy.diag(noise) >> 0]).solve(cvxpy.CLARABEL)
    result, scaled = eiv.frisch(cov), eiv.frisch(cov * np.outer(units, units))
    close(result.dual_value, optimum, 1e-6)
    check_certificates(cov, result)
    assert (scaled.corank_lower, scaled.corank_upper) == (result.corank_lower, result.corank_upper)
    close(scaled.noise_var / units**2, result.noise_var, 1e-5)


@given(seeds)
def test_inverse_variances_are_a_weight_for_the_same_relations(seed):
    rng = np.random.default_rng(seed)
    cov = one_factor(*rng.uniform(0.5, 2, 4)) + np.diag(rng.random(4))
    result = eiv.frisch(cov)
    same = eiv.weighted(cov, 1 / result.noise_var, result.corank_lower)
    close(same.relations.T @ same.relations, result.relations.T @ result.relations, 1e-8)
    close(np.sum(np.diag(same.noise) / result.noise_var), result.corank_lower, 1e-8)


def test_planted_factor_models():
    rng = np.random.default_rng(0)
    covs, coranks = [], []
    for n in rng.integers(4, LARGEST + 1, 500):
        loadings = rng.standard_normal((n, rng.integers(1, (n + 1) // 2)))
        units = 10 ** rng.uniform(-3, 3, n)
        cov = loadings @ loadings.T + np.diag(rng.uniform(0.1, 1, n))
        covs.append(padded(cov * np.outer(units, units)))
        coranks.append(LARGEST - loadings.shape[1])
    batch = _batched(np.array(covs))
    assert np.mean(batch.closed & (batch.corank_lower == np.array(coranks, np.int32))) >= 0.99
    assert (np.asarray(batch.corank_upper) >= coranks).all()
    for index, cov in enumerate(covs):
        check_certificates(cov, member(batch, index))


def test_two_factors_among_five_variables_are_recovered():
    # The trace's minimum lies elsewhere in about one such model in fifteen.
    rng = np.random.default_rng(2)
    loadings, noise = rng.standard_normal((500, 5, 2)), rng.uniform(0.1, 1, (500, 5))
    covs = [padded(f @ f.T + np.diag(d)) for f, d in zip(loadings, noise, strict=True)]
    batch = jax.device_get(_batched(np.array(covs)))
    np.testing.assert_array_equal(batch.corank_lower, LARGEST - 2)
    close(batch.noise_var[:, :5], noise, 1e-2)


def test_certificates_without_structure_and_beside_bad_members():
    rng = np.random.default_rng(1)
    loadings = np.array([[1, 1, 1, 0, 0, 1], [0, 0, 1, 1, 1, -1]])
    covs = np.tile(padded(loadings.T @ loadings + np.eye(6)), (500, 1, 1))
    covs[1, 0, 0], covs[2, 0, 0], covs[3] = np.nan, -1, padded(ONES)
    covs[4:64] = [padded(wishart(rng, n)) for n in rng.integers(4, LARGEST + 1, 60)]
    batch = _batched(covs)
    assert batch.status[:5].tolist() == [0, 1, 1, eiv.Status.SINGULAR, 0]
    assert np.isnan(batch.noise_var[1:4]).all()
    assert not batch.closed[1:4].any()
    assert batch.coef_bounds().shape == (500, LARGEST - 1, 2)
    example = member(batch, 0)
    assert example.corank_lower == example.corank_upper == 4 + 14
    close(example.dual_value, 4.4 + 14, 1e-8)
    close(example.noise_var, np.ones(LARGEST), 1e-8)
    for index in range(4, 64):
        check_certificates(covs[index], member(batch, index))


def test_the_tolerance_decides_what_is_nearly_a_relation():
    cov = one_factor(1, 2, 1, 1) + 1e-4 * one_factor(1, -1, 1, 0)
    assert eiv.frisch(cov).corank_lower == 2
    assert eiv.frisch(cov, tol=1e-2).corank_lower == 3


def test_float32(x64_off):
    units = np.array([1e6, 1, 1e-6, 10])
    cov = one_factor(4, 1, 1, 1) * np.outer(units, units)
    result = eiv.frisch(jnp.asarray(cov))
    assert (result.corank_lower, result.corank_upper, result.noise_var.dtype) == (3, 3, np.float32)
    close(np.asarray(result.noise_var) / units**2, np.ones(4), 1e-3)


def test_the_closed_forms_differentiate():
    direction = wishart(np.random.default_rng(2), 3)

    def outputs(cov):
        result = eiv.frisch(cov)
        return result.noise_var, result.coef_bounds()

    slopes = jax.jit(lambda cov: jax.jvp(outputs, (cov,), (direction,))[1])
    for part, cov in enumerate([one_factor(3, 1, 2), np.linalg.inv(one_factor(3, 1, 2))]):
        ahead, behind = (outputs(cov + step * direction)[part] for step in (1e-7, -1e-7))
        close(slopes(cov)[part], (ahead - behind) / 2e-7, 1e-6)
    assert np.isnan(slopes(cov)[0]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eiv.frisch(ONES), "singular"),
        (lambda: eiv.frisch(ONES - EYE / 2), "not positive semidefinite"),
        (lambda: eiv.frisch(EYE, tol=0), "between 0 and 1"),
        (lambda: eiv.frisch(EYE).coef_bounds(3), "response is 3"),
        (lambda: eiv.frisch(EYE).solution([1, -1, 0]), "must not be negative"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
