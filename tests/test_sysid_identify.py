"""Fitting models and choosing lags: the paper's examples, statsmodels and real records."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.tsa.api import VAR, AutoReg

import jaxsingreg as jsr
from jaxsingreg.sysid import StateSpace, fit_arx, fit_state_space, select_lags

from .helpers import close, member, same_line, textbook

DRAWS = 10_000
# Records of this length with two outputs, one input and two lags share one compiled fit.
T = 300
ARX = {"lags": 2, "intercept": True}
SELECT = {"max_lags": 4, "intercept": True}
FIRST = ([[0.9, 1], [0, 0]], [0, 1], None, None)


def record(seed=0, u=None, noise=((1, 0.3), (0, 0.5)), length=T):
    """Two outputs of second order."""
    rng = np.random.default_rng(seed)
    y = rng.standard_normal((length, 2)) @ np.array(noise)
    u = rng.standard_normal((length, 1)) if u is None else u[:, None]
    for k in range(2, length):
        y[k] += [0.6, -0.3] * y[k - 1] + [-0.3, 0.4] * y[k - 2, ::-1] + [1, 0.5] * u[k - 1]
    return y, u


def lagged(y, u, lags):
    """The states `(y[k-1], u[k-1], …)` for `k` from `lags` to `T`."""
    z = np.hstack([y, u])
    return np.array([z[k - lags : k][::-1].ravel() for k in range(lags, len(z) + 1)])


def many_draws(model, steps, identify):
    def draw(key):
        noise, push, start = jax.random.split(key, 3)
        u, x0 = jax.random.normal(push, (steps,)), jax.random.normal(start, (2,))
        return identify(*model.simulate(noise, u, x0), u)

    found = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), DRAWS))
    assert found.ok.all()
    assert (found.fit.rank == 1).all()
    return jax.device_get(found.model), np.asarray(found.model.cov)


def test_first_example_of_the_paper_on_every_draw():
    truth = StateSpace.from_factor(*FIRST, [1, 1])
    model, cov = many_draws(truth, 10, lambda x, _, u: fit_state_space(x, u))
    coef = np.concatenate([model.A, model.B], axis=2)
    close(coef[:, 0] - coef[:, 1], np.tile([0.9, 1, -1], (DRAWS, 1)))
    close(cov / cov[:, :1, :1], np.ones((DRAWS, 2, 2)))
    assert (cov > 0).all()
    assert cov.mean() == pytest.approx(0.7, abs=0.05)


def test_second_example_of_the_paper_on_every_draw():
    truth = StateSpace.from_innovations([[0.9, 1], [0.1, 0]], [0, 1], [1, 0], 0, [0.9, 0.1], 1)
    model, cov = many_draws(truth, 12, lambda _, y, u: fit_arx(y, u, lags=2))
    coef = np.block([[model.A, model.B], [model.C, model.D]])
    np.testing.assert_array_equal(coef[:, 0], coef[:, 4])
    np.testing.assert_array_equal(coef[:, 1:4], np.tile(np.eye(5)[[4, 0, 1]], (DRAWS, 1, 1)))
    g = np.array([1, 0, 0, 0, 1])
    np.testing.assert_array_equal(cov, cov[:, :1, :1] * np.outer(g, g))
    assert (cov[:, 0, 0] > 0).all()
    assert cov[:, 0, 0].mean() == pytest.approx(0.5, abs=0.05)


def test_arx_equals_the_full_regression_of_the_paper():
    y, u = record()
    short, full = (
        fit_arx(y, u, **ARX),
        fit_state_space(lagged(y, u, 2), u[2:], y[2:], intercept=True),
    )
    assert short.fit.rank == full.fit.rank == 2
    for name in ("A", "B", "C", "D", "cov", "state_offset", "output_offset", "x0", "x0_std"):
        close(getattr(short.model, name), getattr(full.model, name))


def test_experiments_are_never_joined():
    rng = np.random.default_rng(0)
    inputs, states = [rng.standard_normal(length) for length in (5, 8, 10, 12, 20)], []
    for u in inputs:
        x = [rng.standard_normal(2)]
        for push in u:
            x.append(np.array(FIRST[0]) @ x[-1] + [0, push] + rng.standard_normal())
        states.append(np.array(x))
    found = fit_state_space(states, inputs)
    x = np.vstack([np.column_stack([x[:-1], u]) for x, u in zip(states, inputs, strict=True)])
    coef, cov, nll = textbook(x, np.vstack([x[1:] for x in states]), 1)
    assert found.fit.rank == 1
    close(np.hstack([found.model.A, found.model.B]), coef)
    close(found.model.Q, cov)
    close(found.fit.nll, nll)
    assert found.model.C.shape == (0, 2)
    # This has as many rows, and a surplus last input.
    joined = fit_state_space(
        np.vstack([x[:-1] for x in states] + [states[-1][-1:]]), np.append(x[:, 2], np.nan)
    )
    assert joined.fit.rank == 2


def test_arx_of_several_experiments():
    (y1, u1), (y2, u2) = record(1, length=100), record(2, length=T - 98)
    x = [np.hstack([lagged(y, u, 2)[:-1], u[2:], 1 + 0 * u[2:]]) for y, u in ((y1, u1), (y2, u2))]
    coef, cov, _ = textbook(np.vstack(x), np.vstack([y1[2:], y2[2:]]), 2)
    for outputs in ([y1, y2], (y1.tolist(), y2.tolist()), [jnp.asarray(y1), pd.DataFrame(y2)]):
        model = fit_arx(outputs, [u1[:, 0], u2[:, 0]], **ARX).model
        close(np.column_stack([model.C, model.D, model.output_offset]), coef)
        close(model.R, cov)


@given(seed=st.integers(0, 10**6))
def test_arx_agrees_with_statsmodels(seed):
    y, u = record(seed)
    peer = VAR(y, np.hstack([np.roll(u, k) for k in (1, 2, 0)])).fit(2)
    found = jax.device_get(fit_arx(y, u, **ARX).fit)
    close(found.coef[:, [0, 1, 3, 4]], np.hstack(peer.coefs))
    close(np.column_stack([found.intercept, found.coef[:, [2, 5, 6]]]), peer.coefs_exog)
    close(found.cov, peer.sigma_u_mle)
    close(found.nll, -peer.llf)


def test_lists_frames_and_integers_give_the_same_model(x64_off):
    y, u = (np.round(100 * a) for a in record())
    expected = textbook(np.hstack([lagged(y, u, 2)[:-1], u[2:], 1 + 0 * u[2:]]), y[2:], 2)[0]
    for data in ((y.tolist(), u[:, 0].tolist()), (pd.DataFrame(y.astype(int)), pd.Series(u[:, 0]))):
        found = fit_arx(*data, **ARX)
        assert isinstance(found.model.A, np.ndarray)
        close(found.model.C, expected[:, :6])
        assert "excited=True" in repr(found.check())


@pytest.mark.parametrize("noise", [((1, 0.3), (0, 0.5)), ((1, 0.3), (0, 0))])
def test_raw_records_simulate_and_predict_with_offsets(noise):
    y, u = record(noise=noise)
    y, u = y + np.array([300, -4000]), u + 50
    found, states = fit_arx(y, u, **ARX), lagged(y, u, 2)
    model = found.model
    regressors = np.hstack([states[:-1], u[2:]])
    close(model.predict(y, u)[2:], found.fit.predict(regressors))
    # From the true first state, the filter's likelihood is the regression's.
    padded = np.vstack([y[2:], np.full((2, 2), np.nan)]), np.roll(u, -2)
    close(model.filter(*padded, x0=states[0]).conditional_nll, found.fit.nll, 1e-10)
    assert np.isfinite(model.filter(y, u).nll)
    # Off the support too, the prediction is the regression's.
    other = record(1)[0] + y.mean(0)
    expected = found.fit.predict(np.hstack([lagged(other, u, 2)[:-1], u[2:]]))
    close(model.predict(other, u)[2:], expected)
    free = np.asarray(model.simulate(None, u)[1])
    assert np.abs(free - y).max() < 6
    assert (np.std(free - y, 0) < 0.8 * y.std(0)).all()


@given(exponents=st.tuples(*[st.integers(-12, 12)] * 3))
def test_units_change_no_rank_and_no_model(exponents):
    y, u = record(noise=((1, 0.3), (0, 0)))
    y[:, 1] += 0.5 * u[:, 0]
    units = 10.0 ** np.array(exponents)
    found, plain = fit_arx(y * units[:2], u * units[2], **ARX), fit_arx(y, u, **ARX)
    assert (found.fit.rank, found.fit.x_rank) == (1, plain.fit.x_rank)
    close(
        found.model.predict(y * units[:2], u * units[2])[2:] / units[None, :2],
        plain.model.predict(y, u)[2:],
        1e-10,
    )


@pytest.mark.parametrize("frequency", [0.1, 1.3, 3.0])
def test_one_sine_is_reported_with_its_direction(frequency):
    found = fit_arx(*record(u=np.sin(frequency * np.arange(T) + 0.4)), **ARX)
    assert not found.excited
    assert not found.ok
    assert found.regressors[2::3] == ("u0[k-1]", "u0[k-2]")
    same_line(found.unidentified[0], [0, 0, -2 * np.cos(frequency), 0, 0, 1, 1], 1e-9)
    np.testing.assert_array_equal(found.unidentified[1:], 0)
    with pytest.raises(
        ValueError, match=r"1 direction.*\n  \S+ u0\[k-1\] \S+ u0\[k-2\] \S+ u0\[k\]\n"
    ):
        found.check()


SINE = np.sin(1.3 * np.arange(T))


@pytest.mark.parametrize("noise", [((1, 0.3), (0, 0.5)), ((1, 0.3), (0, 0))])
@pytest.mark.parametrize(
    "sine",
    [SINE.round(4), SINE.round(8), np.sin(1.3 * np.arange(T, dtype=np.float32)).astype(float)],
    ids=["4 digits", "8 digits", "computed in float32"],
)
def test_rounding_does_not_pass_for_excitation(sine, noise):
    y, u = record(u=sine, noise=noise)
    found = jax.device_get(fit_arx(y, u, **ARX))
    assert not found.ok
    same_line(found.unidentified[0], [0, 0, -2 * np.cos(1.3), 0, 0, 1, 1], 1e-4)
    # The rounded regressors would give coefficients of 1e3 to 1e7.
    x = np.hstack([lagged(y, SINE[:, None], 2)[:-1], SINE[2:, None], np.ones((T - 2, 1))])
    expected = textbook(x, y[2:], 1)[0]
    coef = np.column_stack([found.fit.coef, found.fit.intercept])
    np.testing.assert_array_equal(coef[:, :6], found.model.C)
    if found.fit.rank == 2:
        close(coef, expected, 1e-3)
    else:
        # Rounding does identify the combination of outputs that has no noise.
        close([0.3, -1] @ coef, [0.18, 0.3, -0.2, -0.4, -0.09, 0, 0, 0], 1e-5)
        close([1, 0.3] @ coef, [1, 0.3] @ expected, 1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_weak_direction_is_kept_where_the_outputs_resolve_it(unit):
    y, u = record(u=SINE.round(4), noise=((1, 0), (0, 1e-9)))
    coef = np.asarray(fit_arx(y, unit * u, **ARX).fit.coef)[:, [2, 5, 6]] * unit
    close(coef[1], [0.5, 0, 0], 1e-4)
    assert np.abs(coef[0]).max() < 1


def test_a_given_rtol_leaves_the_least_squares_coefficients():
    y, u = record(u=SINE.round(4))
    x = np.hstack([lagged(y, u, 2)[:-1], u[2:], 1 + 0 * u[2:]])
    close(fit_arx(y, u, rtol=1e-12, **ARX).fit.coef, textbook(x, y[2:], 2)[0][:, :-1], 1e-8)


@pytest.mark.parametrize("dither", [0, 0.01])
def test_feedback_needs_dither(dither):
    rng = np.random.default_rng(0)
    y, u = rng.standard_normal((T + 1, 2)), dither * rng.standard_normal(T + 1)
    for k in range(1, T + 1):
        y[k] += 0.5 * y[k - 1] + u[k - 1]
        u[k] += 2 - 0.4 * y[k - 1, 0]
    found = fit_arx(y[1:], u[1:], **ARX)
    assert found.excited == (dither > 0)
    # The control law holds at k and at k - 1.
    laws = np.array([[0.4, 0, 0, 0, 0, 0, 1], [0, 0, 1, 0.4, 0, 0, 0]]) / np.hypot(1, 0.4)
    close(found.unidentified.T @ found.unidentified, laws.T @ laws * (dither == 0))


def test_padded_float32_batch_without_feedthrough():
    y, u = (
        np.array(a, np.float32) for a in zip(*(record(s, length=40) for s in range(3)), strict=True)
    )
    weights = np.arange(40) < np.array([[40], [25], [40]])
    y[1, 25:], u[2] = np.nan, 0

    def run(y, u, weights):
        return fit_arx(y, u, lags=1, feedthrough=False, weights=weights)

    found = jax.jit(jax.vmap(run))(y, u, weights)
    assert found.model.A.dtype == np.float32
    np.testing.assert_array_equal(found.excited, [True, True, False])
    np.testing.assert_array_equal(found.model.D, 0)
    coef, cov, _ = textbook(np.hstack([y[1, :24], u[1, :24]]), y[1, 1:25], 2)
    close(found.model.C[1], coef, 1e-5)
    close(found.model.R[1], cov, 1e-5)
    assert np.isfinite(member(found.model, 1).x0_std).all()
    with pytest.raises(ValueError, match=r"(?s)in 1 of 3 batch members.*1 u0\[k-1\]"):
        found.check()


def summary(y, u):
    model = fit_arx(y, u, **ARX).model
    parts = (model.impulse_response(5), model.cov, model.state_offset, model.x0, model.x0_std)
    return sum(jnp.sin(a).sum() for a in parts)


@jax.jit
def gradient(y, u):
    return jax.grad(lambda y, u: summary(y, u) + selection(y), (0, 1))(y, u)


def selection(y):
    return select_lags(y, record()[1], **SELECT).criterion.mean() / T


@pytest.mark.parametrize("excited", [True, False])
def test_gradient_through_fit_and_selection(excited):
    y, u = record(u=None if excited else SINE.round(4))
    # The input moves as it would with the sine's frequency.
    time = np.arange(T)[:, None]
    d_y, d_u = np.random.default_rng(1).standard_normal(y.shape), time / T * np.cos(1.3 * time)
    ends = [summary(y + s * d_y, u + s * d_u) + selection(y + s * d_y) for s in (1e-5, -1e-5)]
    slope = sum(map(np.vdot, gradient(y, u), (d_y, d_u)))
    close(slope, (ends[0] - ends[1]) / 2e-5, 1e-7 if excited else 1e-3)


@pytest.mark.parametrize("criterion", ["aic", "bic", "hqic"])
@given(seed=st.integers(0, 10**6))
def test_order_agrees_with_statsmodels(criterion, seed):
    y = record(seed, length=60)[0]
    found = jax.device_get(select_lags(y, criterion=criterion, **SELECT))
    peer = VAR(y).select_order(4)
    assert found.lags == peer.selected_orders[criterion]
    close(np.diff(found.criterion) / 56, np.diff(peer.ics[criterion]), 1e-10)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_an_exact_relation_wins_whatever_the_criterion(unit):
    y, u = record()
    y[:, 1] = np.roll(y[:, 0], 3) + 2 * u[:, 0]
    y *= unit
    found = select_lags(y, u, **SELECT)
    np.testing.assert_array_equal(found.rank, [2, 2, 2, 1, 1])
    assert found.lags == 3
    # In small units the criterion alone would prefer a full-rank order.
    assert (np.argmin(found.criterion) < 3) == (unit < 1)
    x = np.hstack([lagged(y / unit, u, 3)[1:-1], u[4:], 1 + 0 * u[4:]])
    close(found.nll[3], textbook(x, y[4:], 1)[2])


def test_a_rank_lost_to_too_few_samples_does_not_win():
    y = record(length=14)[0]
    found = select_lags(y, **SELECT)
    np.testing.assert_array_equal(found.rank, [2, 2, 2, 2, 1])
    np.testing.assert_array_equal(found.eligible, [True] * 4 + [False])
    assert int(found.lags) == np.argmin(np.asarray(found.criterion)[:4])
    assert select_lags(jnp.asarray(y).at[5].set(jnp.nan), **SELECT).lags == -1


def test_selected_order_can_be_passed_on():
    y, u = record()
    assert len(fit_arx(y, u, lags=select_lags(y, u, **SELECT).lags, intercept=True).model.A) == 6


# The columns of the inputs and of the outputs.
DAISY = {
    "dryer": (slice(0, 1), slice(1, 2)),
    "CD_player_arm": (slice(0, 2), slice(2, 4)),
    "glassfurnace": (slice(1, 4), slice(4, 10)),
    "evaporator": (slice(0, 3), slice(3, 6)),
    "steamgen": (slice(1, 5), slice(5, 9)),
}


@pytest.mark.parametrize("name", DAISY)
def test_daisy_predictions_equal_those_of_statsmodels(reference_data, name):
    table = np.loadtxt(reference_data / "daisy" / f"{name}.dat")
    u, y = (table[:, columns] for columns in DAISY[name])
    half, exog = len(y) // 2, np.hstack([np.roll(u, k, 0) for k in (1, 2)])
    found = fit_arx(y[:half], u[:half], feedthrough=False, **ARX).check()
    assert found.fit.rank == y.shape[1]
    if y.shape[1] == 1:
        peer = AutoReg(y[:half, 0], 2, exog=exog[:half]).fit().params[:, None]
        peer = peer[[0, 3, 4, 1, 2]]
    else:
        peer = VAR(y[:half], exog[:half]).fit(2).params
    x = np.hstack([np.ones((len(y), 1)), exog, np.roll(y, 1, 0), np.roll(y, 2, 0)])
    model, states = jax.device_get(found.model), lagged(y[half:], u[half:], 2)[:-1]
    predicted = states @ model.C.T + model.output_offset
    if name == "glassfurnace":
        # Its noise is nearly singular. One record is enough, as each compiles its own filter.
        close(model.predict(y[half:], u[half:])[2:], predicted)
    close(predicted, x[half + 2 :] @ peer, 1e-9)
    assert (np.std(predicted - y[half + 2 :], 0) < np.std(y[half:], 0)).all()


def test_tennessee_eastman_controller_relations(reference_data):
    table = np.loadtxt(reference_data / "tep" / "d00_te.dat")
    # Five significant digits.
    steps = 10 ** (np.floor(np.log10(np.abs(table).max(0))) - 4)
    found = fit_state_space(table, intercept=True, resolution=steps)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    assert found.fit.rank == 50
    relations = np.asarray(found.fit.relations)[:2]
    slopes = -np.linalg.solve(relations[:, [47, 48]], relations[:, [11, 14]])
    close(slopes, np.diag([2.06, 1.62]) * 100 / 70, 1e-3)
    assert not found.fit.status & jsr.Status.NONFINITE


Y, U = record(length=30)
GAP = np.where(np.arange(30)[:, None] == 7, np.nan, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_arx(Y, U[1:], lags=1), "inputs has length 29.*needs 30; trim"),
        (lambda: fit_arx(Y, U.T, lags=1), "look transposed"),
        (lambda: fit_arx(Y.T, lags=3), "time must run down the rows"),
        (lambda: fit_arx([Y, Y], U, lags=1), "1 experiment.*outputs holds 2"),
        (lambda: fit_arx([Y, U], lags=1), "need equal columns"),
        (lambda: fit_arx([Y, Y[:2]], lags=2), r"outputs\[1\] has shape.*lower lags"),
        (lambda: fit_arx(Y, U, lags=8), "too many.*use lags=7 or fewer"),
        (lambda: fit_arx(Y, lags=1.5), "lags must be an integer"),
        (lambda: jax.jit(lambda n: fit_arx(Y, lags=n))(1), "cannot be traced"),
        (lambda: fit_arx(GAP, U, lags=1), "outputs holds nan at row 7.*list of experiments"),
        (lambda: fit_arx(GAP, lags=1, weights=~np.isnan(GAP[:, 0])), "row 7.*weight 0"),
        (lambda: fit_state_space([Y, GAP]), r"states\[1\] holds nan at row 7"),
        (lambda: fit_state_space(Y, U[2:]), "needs 29 or 30"),
        (lambda: fit_state_space(Y[:1]), "at least two rows"),
        (lambda: select_lags(Y, max_lags=10), "use max_lags=9 or fewer"),
        (lambda: select_lags(Y, max_lags=1, criterion="r2"), "one of aic, bic, hqic"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
