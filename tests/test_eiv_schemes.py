"""The closed-form schemes and the theorems about them."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jaxsingreg as jsr
from jaxsingreg import eiv

from .helpers import close, member, same_line

EYE, ONES = np.eye(3), np.ones((3, 3))
THESIS = EYE + ONES
PAIR = np.array([[2.0, 1], [1, 2]])
seeds, coranks = st.integers(0, 2**32 - 1), st.integers(1, 3)


def draw(seed):
    """A generator, centred samples of four variables, and their covariance."""
    rng = np.random.default_rng(seed)
    data = rng.standard_normal((12, 4)) @ (np.eye(4) + rng.uniform(-0.3, 0.3, (4, 4)))
    data -= data.mean(0)
    return rng, data, data.T @ data / len(data)


def gls(cov, relations):
    pushed = relations @ cov
    return pushed.T @ np.linalg.solve(pushed @ relations.T, pushed)


def onto(rows):
    return np.linalg.pinv(rows) @ rows


def test_elementary_and_ordinary_least_squares():
    one = eiv.elementary(THESIS, 0)
    close(one.noise, np.diag([4 / 3, 0, 0]))
    same_line(one.relations[0], [3, -1, -1])
    assert (one.corank, one.noise_rank, one.ok) == (1, 1, True)
    assert not one.relations[1:].any()
    two = eiv.ordinary(THESIS, [0, 1])
    close(two.noise, [[1.5, 0.5, 0], [0.5, 1.5, 0], [0, 0, 0]])
    assert not two.noise[2].any()
    close(eiv.elementary(THESIS, -1).noise, np.diag([0, 0, 4 / 3]))
    assert "corank=2" in repr(two)


def test_a_tie_across_the_cut_is_reported():
    circle = eiv.weighted(THESIS, EYE, 1)
    assert (circle.tie_dimension, circle.unique, circle.status) == (1, False, eiv.Status.NOT_UNIQUE)
    close(np.trace(circle.noise), 1)
    with pytest.raises(ValueError, match="tie across the cut"):
        circle.check()
    plane = eiv.weighted(THESIS, EYE, 2).check()
    close(plane.noise, EYE - ONES / 3)


@pytest.mark.parametrize(
    ("spectrum", "corank", "dimension"),
    [
        ([1, 1, 1, 1], 2, 4),
        ([1, 2, 2, 2], 2, 2),
        ([0, 0, 0, 1], 1, 2),
        ([0, 0, 1, 1], 2, 0),
        ([1, 1 + 1e-10, 2, 3], 1, 0),
    ],
)
def test_dimension_of_the_solution_set(spectrum, corank, dimension):
    for seed in range(20):
        rng, _, cov = draw(seed)
        axes = np.linalg.inv(np.linalg.cholesky(cov)).T @ np.linalg.qr(rng.random((4, 4)))[0]
        weight = axes * np.array(spectrum) @ axes.T
        result = eiv.weighted(cov, weight, corank)
        assert result.tie_dimension == dimension
        close(np.trace(weight @ result.noise), sum(spectrum[:corank]))


def test_a_tie_of_many_eigenvalues():
    for seed in range(10):
        loadings = np.random.default_rng(seed).standard_normal((52, 2))
        assert eiv.principal(loadings @ loadings.T + np.eye(52), 3).tie_dimension == 3 * (50 - 3)


@pytest.mark.parametrize("decades", [1, 6])
def test_many_variables_agree_with_eigh(decades):
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((52, 52)))[0]
    spectrum = np.logspace(0, decades, 52)
    found = eiv.principal(axes * spectrum @ axes.T, 3)
    assert found.ok
    close(found.noise, axes[:, :3] * spectrum[:3] @ axes[:, :3].T, 1e-14 * spectrum[-1])


def test_d_norm_example():
    result = eiv.weighted(PAIR, [1, 4], 1)
    same_line(result.relations[0], [1, -0.6055512755], 1e-10)
    close(result.noise, [[1.2773500981, -0.1933752453], [-0.1933752453, 0.0292746566]], 1e-10)
    close(np.trace(np.diag([1.0, 4]) @ result.noise), 5 - 13**0.5)


def test_no_diagonal_weight_reaches_every_gls_solution():
    unreachable, cheaper = eiv.kalman_gls(PAIR, [1, 1]), eiv.kalman_gls(PAIR, [1, -1])
    close(np.diag(unreachable.noise), [1.5, 1.5])
    close(np.diag(cheaper.noise), [0.5, 0.5])
    angles = np.linspace(0, np.pi / 2, 21)
    found = [eiv.weighted(PAIR, [np.cos(a), np.sin(a)], 1).relations[0] for a in angles]
    slopes = np.array([-a[1] / a[0] for a in found])
    close(slopes[[0, -1]], [2, 0.5])
    assert (np.diff(slopes) < 0).all()
    same_line(eiv.weighted(PAIR, eiv.weight_for(unreachable), 1).relations[0], [1, 1])


def test_the_spectral_norm_ties_where_the_trace_does_not():
    cov = np.diag([1.0, 2, 3])
    best, tilted = eiv.principal(cov, 2), eiv.kalman_gls(cov, [[0, 1, 0], [3, 0, 1]])
    close(best.noise, np.diag([1, 2, 0]))
    close(tilted.noise, [[0.75, 0, 0.75], [0, 2, 0], [0.75, 0, 0.75]])
    close([eiv.criteria(each).noise_norm for each in (best, tilted)], [2, 2])
    close([eiv.criteria(each).snr for each in (best, tilted)], [3 / 3, 2.5 / 3.5])
    assert best.unique


@pytest.mark.parametrize(("unit", "best"), [(1, 1), (0.02, 2), (0.001, 3)])
def test_the_likelihoods_corank_depends_on_units(unit, best):
    eigenvalues = unit * np.arange(1, 5)
    scores = [eiv.criteria(eiv.principal(np.diag(eigenvalues), q), 10) for q in (1, 2, 3)]
    likelihoods = [score.log_likelihood for score in scores]
    close(likelihoods, -5 * np.log(2 * np.pi * np.e * eigenvalues).cumsum()[:3])
    assert np.argmax(likelihoods) + 1 == best
    assert np.argmax([s.snr for s in scores]) == np.argmin([s.noise_norm for s in scores]) == 0


def test_checks_of_proposed_decompositions():
    frisch = eiv.check_decomposition(THESIS, [1, 1, 0])
    assert (frisch.valid, frisch.is_gls, frisch.corank, frisch.noise_rank) == (True, False, 1, 2)
    close(frisch.eigenvalues, [0, 0.5, 1])
    assert eiv.check_decomposition(THESIS, EYE).corank == 2
    skew = np.array([[0.5, 0.1, 0], [-0.1, 0.5, 0], [0, 0, 0]])
    for noise in (4 * EYE, [1, 1, -0.01], skew):
        assert not eiv.check_decomposition(THESIS, noise).valid
    assert not eiv.check_decomposition([[4, 3, 3], [3, 4, 1], [3, 1, 4]], [-5, 3, 3]).valid
    assert not eiv.check_decomposition(ONES, EYE / 10).valid
    singular = eiv.check_decomposition(ONES, ONES / 2)
    assert (singular.valid, singular.corank) == (True, 2)


def test_the_noise_norm_bounds_the_corank():
    assert [eiv.corank_bound(THESIS, e) for e in (0, 0.999, 1, 3.9, 4)] == [0, 0, 2, 2, 3]
    assert eiv.corank_bound(ONES, 0) == 2
    close(eiv.signal_bounds(THESIS, 2), [[0, 1], [0, 1], [2, 4]])
    assert eiv.corank_bound(jnp.asarray(-THESIS), 1) == -1


@given(seeds, coranks)
def test_any_decomposition_obeys_the_theorems(seed, q):
    rng, _, cov = draw(seed)
    rank = int(rng.integers(q, 5))
    shares = np.r_[np.zeros(4 - rank), np.sort(rng.uniform(0.1, 0.9, rank - q)), np.ones(q)]
    axes = np.linalg.cholesky(cov) @ np.linalg.qr(rng.standard_normal((4, 4)))[0]
    noise = axes * shares @ axes.T
    signal, precision = cov - noise, np.linalg.inv(cov)
    found = eiv.check_decomposition(cov, noise)
    assert (found.valid, found.corank, found.noise_rank) == (True, q, rank)
    assert found.is_gls == (rank == q)
    close(found.eigenvalues, shares)
    excess = noise - noise @ precision @ noise
    close(cov + signal - signal @ precision @ signal, cov + excess)
    assert np.linalg.eigvalsh(excess)[0] > -1e-12

    size, spectrum = np.linalg.norm(noise, 2), np.linalg.eigvalsh(cov)
    bounds = eiv.noise_bounds(cov, q, noise_rank=rank)
    close(bounds.trace, [spectrum[:q].sum(), spectrum[-rank:].sum()])
    close(bounds.norm, spectrum[[q - 1, -1]])
    intervals = np.vstack([bounds.trace, bounds.norm, eiv.signal_bounds(cov, size)])
    values = np.r_[np.trace(noise), size, np.linalg.eigvalsh(signal)]
    assert ((intervals[:, 0] - 1e-12 <= values) & (values <= intervals[:, 1] + 1e-12)).all()
    assert eiv.corank_bound(cov, size) >= q
    least = eiv.kalman_gls(cov, np.linalg.inv(axes)[-q:])
    assert np.linalg.eigvalsh(noise - least.noise)[0] > -1e-12


@given(seeds, coranks)
def test_the_gls_projector_splits_each_sample(seed, q):
    rng, data, cov = draw(seed)
    relations = rng.standard_normal((q, 4))
    result = eiv.kalman_gls(cov, relations)
    close(result.noise, gls(cov, relations), 1e-10)
    close(result.signal + result.noise, cov)
    close(result.relations.T @ result.relations, onto(relations), 1e-10)
    close(result.projector @ result.projector, result.projector)
    close(result.projector @ cov, result.noise)
    assert eiv.check_decomposition(cov, result.noise).is_gls
    signal, noise = result.split(data)
    close(signal + noise, data)
    close(noise.T @ noise / len(data), result.noise)
    close(signal.T @ noise / len(data), 0)
    close(eiv.covariance(data + 7), cov)
    close(result.split(data + 7, mean=7)[1], noise)


@given(seeds, coranks)
def test_gls_depends_on_neither_basis_nor_coordinates(seed, q):
    rng, _, cov = draw(seed)
    relations = rng.standard_normal((q, 4))
    result = eiv.kalman_gls(cov, relations)
    mixing = np.linalg.qr(rng.standard_normal((q, q)))[0] * 10 ** rng.uniform(-9, 9, (q, 1))
    close(eiv.kalman_gls(cov, mixing @ relations).noise, result.noise, 1e-10)
    close(eiv.kalman_gls(cov, result.relations).noise, result.noise)
    change, units = np.eye(4) + rng.uniform(-0.2, 0.2, (4, 4)), 10 ** rng.uniform(-12, 12, 4)
    square = np.outer(units, units)
    moved = eiv.kalman_gls(
        change @ cov @ change.T * square, relations @ np.linalg.inv(change) / units
    )
    close(moved.noise / square, change @ result.noise @ change.T, 1e-10)
    standard = np.asarray(moved.relations)[:q] * units
    standard /= np.linalg.norm(standard, axis=1, keepdims=True)
    close(standard @ (moved.signal / square), 0, 1e-10)


@given(seeds, coranks)
def test_theorem_9_and_the_duality(seed, q):
    rng, _, cov = draw(seed)
    precision, along = np.linalg.inv(cov), rng.standard_normal((q, 4))
    result = eiv.from_noise_directions(cov, along)
    close(result.noise, along.T @ np.linalg.solve(along @ precision @ along.T, along), 1e-10)
    others = scipy.linalg.null_space(along @ precision).T
    close(eiv.from_signal_directions(cov, others).noise, result.noise, 1e-10)
    swapped = eiv.dual(result)
    close(swapped.noise, eiv.from_noise_directions(cov, others).noise, 1e-10)
    close(swapped.signal, result.noise)
    assert swapped.corank == 4 - q


@given(seeds, coranks)
def test_the_classical_schemes_are_cases_of_gls(seed, q):
    rng, _, cov = draw(seed)
    chosen = rng.permutation(4)[:q]
    close(eiv.ordinary(cov, chosen).noise, gls(cov, np.linalg.inv(cov)[chosen]))
    vectors = np.linalg.eigh(cov)[1].T
    close(eiv.principal(cov, q).noise, gls(cov, vectors[:q]), 1e-10)
    close(eiv.principal(cov, q, which=chosen).noise, gls(cov, vectors[chosen]), 1e-10)
    best = eiv.criteria(eiv.principal(cov, q))
    other = eiv.criteria(eiv.kalman_gls(cov, rng.standard_normal((q, 4))))
    assert best.snr > other.snr
    assert best.noise_norm < other.noise_norm
    assert best.log_likelihood > other.log_likelihood


@given(seeds, coranks, st.booleans())
def test_the_d_norm_solution_and_its_inverse_map(seed, q, definite):
    rng, _, cov = draw(seed)
    factor = rng.standard_normal((4, 4 if definite else 4 - q))
    weight, root = factor @ factor.T, scipy.linalg.sqrtm(cov)
    costs, vectors = np.linalg.eigh(root @ weight @ root)
    result = eiv.weighted(cov, weight, q).check()
    close(result.noise, root @ onto(vectors[:, :q].T) @ root, 1e-9)
    close(np.trace(weight @ result.signal), costs[q:].sum())

    target = eiv.kalman_gls(cov, rng.standard_normal((q, 4)))
    back, precision = eiv.weight_for(target, definite=definite), np.linalg.inv(cov)
    close(back, precision @ (target.signal + definite * cov) @ precision)
    close(eiv.weighted(cov, back, q).check().noise, target.noise, 1e-10)


@given(seeds, coranks)
def test_principal_components_are_right_in_wild_units(seed, q):
    rng, _, cov = draw(seed)
    units = 10 ** rng.uniform(-12, 12, 4)
    square = np.outer(units, units)
    with mpmath.workdps(120):
        values, vectors = mpmath.eigsy(mpmath.matrix(cov * square))
        noise = vectors[:, :q] * mpmath.diag(values[:q]) * vectors[:, :q].T
    values, noise = (np.array(a.tolist(), float) for a in (values, noise))
    result = eiv.principal(cov * square, q).check()
    close(result.noise / square, noise / square, 1e-11)
    scores = eiv.criteria(result)
    close(scores.noise_norm, values[q - 1, 0], 1e-11)
    close(scores.log_likelihood, -np.log(2 * np.pi * np.e * values[:q]).sum() / 2, 1e-11)


def test_example_9_of_the_regression_paper():
    cov = np.array([[6, 2, 2, 2], [2, 2, 0, 2], [2, 0, 2, 0], [2, 2, 0, 2]]) / 4
    for result in (
        eiv.ordinary(cov, [0, 1]),
        eiv.kalman_gls(cov, [[1, 0, -1, -1], [0, 1, 0, -1]]),
        eiv.from_noise_directions(cov, np.eye(4)[:2]),
        eiv.weighted(cov, [0, 0, 1, 1], 2),
    ):
        close(result.noise, np.diag([0.5, 0, 0, 0]))
        assert (result.corank, result.noise_rank, result.status) == (2, 1, 0)
        close(result.noise @ np.linalg.pinv(cov) @ result.noise, result.noise)


@given(seeds, st.integers(0, 2), st.booleans())
def test_least_squares_agrees_with_fit(seed, rank, collinear):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((12, 2))
    x[:, 1] = 3 * x[:, 0] if collinear else x[:, 1]
    y = x @ rng.standard_normal((2, 2))
    y += rng.standard_normal((12, rank)) @ np.linalg.qr(rng.standard_normal((2, 2)))[0][:rank]
    fit, data = jsr.fit(x, y), np.hstack([y, x])
    cov, relations = eiv.covariance(data, centre=False), np.hstack([np.eye(2), -fit.coef])
    for result in (eiv.ordinary(cov, [0, 1]), eiv.kalman_gls(cov, relations)):
        assert (result.noise_rank, result.corank) == (rank, 2 + collinear)
        close(result.noise, scipy.linalg.block_diag(fit.cov, np.zeros((2, 2))), 1e-10)
        close(result.split(data)[0], np.hstack([fit.predict(x), x]), 1e-10)
        close(relations @ result.relations.T @ result.relations, relations, 1e-10)


def test_a_constant_is_an_exact_relation():
    _, data, cov = draw(0)
    data[:, 3] = 0.1
    result = eiv.elementary(eiv.covariance(data), 0)
    assert (result.corank, result.noise_rank) == (2, 1)
    close(result.noise[0, 0], 1 / np.linalg.inv(cov[:3, :3])[0, 0])


def test_tennessee_eastman_controllers(reference_data):
    data = np.loadtxt(reference_data / "tep" / "d00_te.dat")
    cov = eiv.covariance(data)
    variances = np.diag(cov)
    assert eiv.corank_bound(cov / np.sqrt(np.outer(variances, variances)), 1e-6) == 2
    relations = np.asarray(eiv.weighted(cov, 1 / variances, 2).check().relations)[:2]
    solved = -np.linalg.solve(relations[:, [47, 48]], relations)
    np.testing.assert_allclose(solved[[0, 1], [11, 14]], [2.06 / 0.7, 1.62 / 0.7], 1e-4)
    standard = np.abs(solved) * np.sqrt(variances / variances[[47, 48], None])
    assert np.delete(standard, [11, 14, 47, 48], axis=1).max() < 2e-3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: eiv.principal(ONES - EYE / 2, 1), ValueError, "cov is not positive semidefinite"),
        (lambda: eiv.elementary(np.triu(THESIS), 1), ValueError, "not symmetric"),
        (lambda: eiv.elementary(np.ones((9, 3)), 1), ValueError, r"shape \(9, 3\)"),
        (lambda: eiv.elementary(THESIS, 3), ValueError, "from 0 to 2"),
        (lambda: eiv.elementary(THESIS, [0, 1]), TypeError, "an integer"),
        (lambda: eiv.ordinary(THESIS, [0, -3]), ValueError, "distinct"),
        (lambda: eiv.ordinary(THESIS, []), ValueError, "between 1 and 2"),
        (lambda: eiv.ordinary(THESIS, [True, False, True]), TypeError, "indices"),
        (lambda: eiv.principal(THESIS, 0), ValueError, "corank is 0"),
        (lambda: eiv.principal(THESIS, 1.0), TypeError, "an integer"),
        (lambda: eiv.principal(THESIS, 2, which=[1]), ValueError, "2 indices"),
        (lambda: eiv.weighted(THESIS, EYE, 3), ValueError, "between 1 and 2"),
        (lambda: eiv.weighted(THESIS, [1, -1, 1], 1), ValueError, "weight is not positive"),
        (lambda: eiv.weighted(THESIS, [1, 1], 1), ValueError, "weight has shape"),
        (lambda: eiv.kalman_gls(THESIS, [[1, 2, 3], [0.1, 0.2, 0.3]]), ValueError, "dependent"),
        (lambda: eiv.kalman_gls(THESIS, [0, 0, 0]), ValueError, "dependent"),
        (lambda: eiv.kalman_gls(THESIS, EYE), ValueError, "number of relations is 3"),
        (lambda: eiv.kalman_gls(THESIS, EYE[:, :2]), ValueError, "transposed"),
        (lambda: eiv.noise_bounds(THESIS, 2, noise_rank=1), ValueError, "between 2 and 3"),
        (lambda: eiv.corank_bound(THESIS, -1), ValueError, "zero or more"),
        (lambda: eiv.covariance([[1, np.nan]]), ValueError, "row 0, column 1"),
        (lambda: eiv.dual(THESIS), TypeError, "expected a Decomposition"),
        (lambda: eiv.principal(THESIS, 2).split(PAIR), ValueError, r"\(T, 3\)"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_host_data_get_float64(x64_off):
    for cov in (THESIS.astype(int), THESIS.tolist(), pd.DataFrame(THESIS)):
        result = eiv.kalman_gls(cov, [3, -1, -1])
        assert isinstance(result.noise, np.ndarray)
        close(result.noise, np.diag([4 / 3, 0, 0]))
        close(result.split([[4, 0, 0]])[1], [[4, 0, 0]])


def test_a_float32_batch_flags_each_member_alone(x64_off):
    rng, _, cov = draw(1)
    units = np.array([1e6, 1e-6, 1, 1e3])
    relations, square = rng.standard_normal((2, 4)), np.outer(units, units)
    covs, rows = np.tile(cov * square, (20, 1, 1)), np.tile(relations / units, (20, 1, 1))
    coranks = np.full(20, 2)
    covs[1, 0, 0], covs[2, 1, 1], rows[3, 1], coranks[3] = np.inf, -1e12, 2 * rows[3, 0], 4

    @jax.jit
    @jax.vmap
    def both(cov, rows, corank):
        return eiv.kalman_gls(cov, rows), eiv.weighted(cov, units**-2, corank)

    results = both(*map(jnp.asarray, (covs, rows, coranks)))
    flags = (eiv.Status.DEPENDENT, eiv.Status.OUT_OF_RANGE)
    expected = (gls(cov, relations), gls(cov, np.linalg.eigh(cov)[1].T[:2]))
    for batch, flag, noise in zip(results, flags, expected, strict=True):
        assert batch.status.tolist() == [0, 1, 1, flag] + [0] * 16
        assert batch.noise.dtype == np.float32
        assert np.isnan(member(batch, slice(1, 4)).noise).all()
        close(member(batch, 19).noise / square, noise, 1e-5)
        with pytest.raises(ValueError, match=r"INVALID in 2 of 20 batch members \(1, 2\)"):
            batch.check()
        with pytest.raises(ValueError, match="is a batch"):
            eiv.weight_for(batch)


def along(function, path, step=1e-5):
    """The derivative at 0 by autodiff and by central differences."""
    value_and_slope = jax.jit(lambda t: jax.jvp(lambda t: function(*path(t)), (t,), (1.0,)))
    (ahead, _), (behind, _) = value_and_slope(step), value_and_slope(-step)
    estimate = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)
    return zip(*map(jax.tree.leaves, (value_and_slope(0.0)[1], estimate)), strict=True)


def test_derivatives_at_a_singular_covariance():
    rng = np.random.default_rng(2)
    data, d_data = rng.standard_normal((2, 12, 3))
    mixing, d_mixing = rng.standard_normal((2, 3, 4))
    rows, d_rows = rng.standard_normal((2, 2, 4))

    def path(t):
        return (data + t * d_data) @ (mixing + t * d_mixing), rows + t * d_rows

    def outputs(data, rows):
        result = eiv.kalman_gls(eiv.covariance(data), rows)
        return result.noise, result.projector, result.relations.T @ result.relations

    for exact, estimate in along(outputs, path):
        close(exact, estimate, 1e-7)


def test_derivatives_with_ties_on_each_side_of_the_cut():
    rng = np.random.default_rng(3)
    axes = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    cov = axes * np.array([1, 1, 3, 3]) @ axes.T
    d_cov, d_weight, probe = (a + a.T for a in rng.standard_normal((3, 4, 4)))

    def score(t):
        return (eiv.weighted(cov + t * d_cov, np.eye(4) + t * d_weight, 2).noise * probe).sum()

    def reference(t):
        root = scipy.linalg.sqrtm(cov + t * d_cov)
        lowest = np.linalg.eigh(root @ (np.eye(4) + t * d_weight) @ root)[1][:, :2]
        return (root @ lowest @ lowest.T @ root * probe).sum()

    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(score), (t,), (1.0,)))(0.0)
    close(slope, (reference(1e-6) - reference(-1e-6)) / 2e-6, 1e-7)
    close(curvature, (reference(1e-4) - 2 * reference(0) + reference(-1e-4)) / 1e-8, 1e-5)
