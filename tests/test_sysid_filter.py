"""The Kalman filter against dense algebra, statsmodels and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, signal
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from jaxsingreg.sysid import StateSpace

from .helpers import close, member

# One shape serves nearly every test, so that the filter compiles once.
N, M, P, K, T = 3, 1, 2, 5, 40
KINDS = ["full", "one noise", "no sensor noise", "no process noise", "twin sensors", "no noise"]


def matrices(seed, kind="full"):
    rng = np.random.default_rng(seed)
    a, b, c, d, f = map(rng.standard_normal, [(N, N), (N, M), (P, N), (P, M), (N + P, K)])
    a *= 0.9 / np.abs(np.linalg.eigvals(a)).max()
    if kind == "one noise":
        f[:, 1:] = 0
    elif kind == "no sensor noise":
        f[N:], f[:, 1:] = 0, 0
    elif kind == "no process noise":
        f[:N], f[:, 1:] = 0, 0
    elif kind == "twin sensors":
        c[1], f[-1] = 2 * c[0], 2 * f[-2]
    elif kind == "no noise":
        f[:] = 0
    return a, b, c, d, f


class Dense:
    """A record drawn from a model, each signal written out as `mean + map @ normals`."""

    def __init__(self, parts, seed=0, missing=0.0, spread=1.0):
        a, b, c, d, f = parts
        rng = np.random.default_rng(seed + 1)
        self.u, self.x0 = rng.standard_normal((T, M)), rng.standard_normal(N)
        self.start = {"x0": self.x0, "x0_cov": np.dot(spread, np.transpose(spread)).tolist()}
        # The last column is the mean.
        state = np.column_stack([np.dot(spread, np.eye(N, N + T * K)), self.x0])
        states, outputs = [], []
        for k in range(T):
            push = np.zeros((N + P, state.shape[1]))
            push[:, N + k * K : N + (k + 1) * K], push[:, -1] = f, np.vstack([b, d]) @ self.u[k]
            states.append(state)
            outputs.append(c @ state + push[N:])
            state = a @ state + push[:N]
        self.states, self.outputs = np.array([*states, state]), np.array(outputs)
        self.draws = np.append(rng.standard_normal(N + T * K), 1)
        self.y = self.outputs @ self.draws
        self.y[rng.random((T, P)) < missing] = np.nan

    def _whitened(self, steps):
        seen = ~np.isnan(self.y) & (np.arange(T) < steps)[:, None]
        rows = self.outputs[seen]
        left, sizes, right = np.linalg.svd(rows[:, :-1], full_matrices=False)
        kept = sizes > 1e-12 * sizes.max(initial=0)
        z = left[:, kept].T @ (self.y[seen] - rows[:, -1]) / sizes[kept]
        return z, sizes[kept], right[kept]

    def nll(self):
        z, sizes, _ = self._whitened(T)
        return (len(z) * np.log(2 * np.pi) + z @ z) / 2 + np.log(sizes).sum(), len(z)

    def given(self, steps, target):
        """The mean and covariance of `target`, given the first `steps` outputs."""
        z, _, basis = self._whitened(steps)
        known = target[:, :-1] @ basis.T
        rest = target[:, :-1] - known @ basis
        return target[:, -1] + known @ z, rest @ rest.T


@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 10**6), missing=st.sampled_from([0, 0.25]))
def test_likelihood_is_the_dense_singular_normal(kind, seed, missing):
    parts = matrices(seed, kind)
    dense = Dense(parts, seed, missing)
    found = StateSpace.from_factor(*parts).filter(dense.y, dense.u, **dense.start)
    nll, rank = dense.nll()
    assert np.sum(np.asarray(found.rank)) == rank
    assert float(found.nll) == pytest.approx(nll, rel=1e-9, abs=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_states_and_predictions_are_the_conditional_moments(kind):
    parts = matrices(3, kind)
    dense, model = Dense(parts, missing=0.2), StateSpace.from_factor(*parts)
    found = jax.device_get(model.filter(dense.y, dense.u, **dense.start))
    ahead = jax.device_get(model.predict(dense.y, dense.u, 3, return_cov=True, **dense.start))
    cases = [((found.next_state, found.next_cov), dense.given(T, dense.states[T]))]
    for k in (0, 1, 2, 5, T - 1):
        state, output = dense.states[k], dense.outputs[k]
        cases += [
            ((found.states[k], found.state_cov[k]), dense.given(k + 1, state)),
            ((found.predicted_states[k], found.predicted_cov[k]), dense.given(k, state)),
            ((dense.y[k] - found.innovations[k], found.innovation_cov[k]), dense.given(k, output)),
            ((ahead[0][k], ahead[1][k]), dense.given(k - 2, output)),
        ]
    for (mean, cov), expected in cases:
        np.testing.assert_allclose(
            np.where(np.isnan(mean), expected[0], mean), expected[0], 0, 1e-9
        )
        np.testing.assert_allclose(cov, expected[1], 0, 1e-9)
    close(found.nll, dense.nll()[0], 1e-10)
    np.testing.assert_array_equal(np.isnan(found.innovations), np.isnan(dense.y))


LONG = 20_011


@pytest.fixture(scope="module")
def long_filter():
    """Compiled for a record of many blocks."""
    record = np.zeros((LONG, P)), np.zeros((LONG, M)), np.zeros(N), np.eye(N)
    run = jax.jit(lambda model, y, u, x0, cov: model.filter(y, u, x0=x0, x0_cov=cov))
    return run.lower(StateSpace.from_factor(*matrices(0)), *record).compile()


def test_the_filter_works_in_about_the_memory_of_its_results(long_filter):
    memory = long_filter.memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("missing", "sensor", "start"), [(0, 1, 1), (0.0005, 1, 1), (0.2, 1, 1e3), (0.2, 1e-4, 1)]
)
def test_full_rank_filter_agrees_with_statsmodels(long_filter, missing, sensor, start):
    a, b, c, d, f = matrices(0)
    f, rng = linalg.block_diag(f[:N, :N], sensor * f[N:, N:]), np.random.default_rng(0)
    y, u, x0 = map(rng.standard_normal, [(LONG, P), (LONG, M), N])
    y[rng.random(y.shape) < missing], cov = np.nan, f @ f.T
    peer = KalmanFilter(P, N, tolerance=0)
    peer.bind(y.copy())
    peer["transition"], peer["design"], peer["selection"] = a, c, np.eye(N)
    peer["state_cov"], peer["obs_cov"] = cov[:N, :N], cov[N:, N:]
    peer["state_intercept"], peer["obs_intercept"] = b @ u.T + 3, d @ u.T - 2
    peer.initialize_known(x0, start * np.eye(N))
    expected = peer.filter()
    model = StateSpace(a, b, c, d, cov, state_offset=3, output_offset=-2)
    found = long_filter(model, y, u, x0, start * np.eye(N))
    close([found.nll, found.conditional_nll], [-expected.llf] * 2)
    close(found.states, expected.filtered_state.T)
    close(found.state_cov, expected.filtered_state_cov.T)
    close(found.predicted_cov, expected.predicted_state_cov.T[:-1])


@pytest.mark.parametrize("kind", ["one noise", "twin sensors"])
def test_exact_relations_hold_across_blocks(long_filter, kind):
    a, _, _, _, f = parts = matrices(0, kind)
    # The record starts from the stationary state, which a long gap before it preserves.
    cov = linalg.solve_discrete_lyapunov(a, f[:N] @ f[:N].T)
    dense = Dense(parts, missing=0.1, spread=np.linalg.cholesky(cov))
    y, u, window = np.full((LONG, P), np.nan), np.zeros((LONG, M)), slice(980, 980 + T)
    y[window] = dense.y - dense.outputs[..., -1]
    found = long_filter(StateSpace.from_factor(*parts), y, u, np.zeros(N), cov)
    close(found.nll, dense.nll()[0], 1e-10)
    mean = dense.given(T, dense.states[T - 1])[0] - dense.states[T - 1, :, -1]
    close(np.asarray(found.states)[window][-1], mean, 1e-9)


def test_conditional_likelihood_sums_the_steps():
    parts = matrices(1, "one noise")
    dense = Dense(parts)
    found = StateSpace.from_factor(*parts).filter(dense.y, dense.u, **dense.start)
    total = 0
    for k in range(T):
        mean, cov = dense.given(k, dense.outputs[k])
        values, vectors = np.linalg.eigh(cov)
        kept = values > 1e-12
        z = (vectors.T @ (dense.y[k] - mean))[kept]
        total += (np.log(2 * np.pi * values[kept]) + z**2 / values[kept]).sum() / 2
    close(found.conditional_nll, total, 1e-10)
    assert abs(found.nll - found.conditional_nll) > 1


def unstable_pivot():
    """One noise, where either output alone has a zero at -20 or 20."""
    a, b, _, d, f = matrices(0, "no noise")
    f[:, 0] = [20, -20, 1, 1, 1]
    return 0.1 * a, b, np.eye(P, N), d, f


def test_exact_relations_keep_the_filter_stable():
    parts = unstable_pivot()
    dense, model = Dense(parts, spread=0.0), StateSpace.from_factor(*parts)
    close(model.filter(dense.y, dense.u, **dense.start).nll, dense.nll()[0], 1e-10)
    gain, _ = model.to_innovations()
    assert np.abs(np.linalg.eigvals(parts[0] - gain @ parts[2])).max() < 1


def with_zeros(*zeros, twins=False):
    """A model whose outputs reveal all the noise, and whose noise model has these zeros."""
    a, b, _, d, f = matrices(0, "no noise")
    c = np.eye(P, N)
    a[:P, P:] = a[P:, :P] = 0
    f[:P, :P], f[N:, :P] = a[:P, :P] - np.diag(zeros), np.eye(P)
    if twins:
        c[1], f[-1], f[:, 1], a[0, 1] = 2 * c[0], 2 * f[-2], 0, 0
    return a, b, c, d, f


def test_an_unstable_zero_is_exact_while_rounding_allows():
    parts = with_zeros(1.6, -0.5)
    dense = Dense(parts, spread=0.0)
    found = StateSpace.from_factor(*parts).filter(dense.y, dense.u, **dense.start)
    draws = dense.draws[N:-1].reshape(T, K)[:, :P]
    assert found.determined.all()
    close(found.nll, (np.log(2 * np.pi) + draws**2).sum() / 2, 1e-8)
    close(found.states, dense.states[:-1] @ dense.draws, 1e-6)
    np.testing.assert_array_equal(found.state_cov, 0)


@pytest.mark.parametrize(
    "parts", [with_zeros(9, 0.5), with_zeros(-20, 6), with_zeros(9, 0, twins=True)]
)
def test_an_unstable_zero_is_flagged_and_the_states_stay_right(parts):
    dense, model = Dense(parts, spread=0.0), StateSpace.from_factor(*parts)
    found = jax.device_get(model.filter(dense.y, dense.u, **dense.start))
    assert np.isnan([found.nll, found.conditional_nll]).all()
    assert found.on_support.all()
    assert 7 < found.determined.sum() == np.argmin(found.determined) < 15
    error = np.abs(found.predicted_states - dense.states[:-1] @ dense.draws)
    assert (error < 1e-3 + 4 * np.diagonal(found.predicted_cov, 0, 1, 2) ** 0.5).all()
    for actual, expected in zip(
        (found.next_state, found.next_cov), dense.given(T, dense.states[T]), strict=True
    ):
        close(actual, expected, 1e-9)
    # From another start the record is impossible, and the filter still recovers.
    wrong = model.filter(dense.y, dense.u, x0=dense.x0 + 1e-6, x0_cov=0.0)
    assert wrong.nll == np.inf
    assert np.abs(wrong.next_state - found.next_state).max() < 1e-2


@pytest.mark.parametrize("sensor", [0, 1])
def test_an_unstable_plant_without_process_noise_is_tracked(sensor):
    _, _, c, d, f = matrices(0, "no noise")
    a, b, rng = np.diag([4.3, 0.5, 0.2]), np.ones((N, 1)), np.random.default_rng(0)
    f[N:, :P] = sensor * np.eye(P)
    x = np.zeros((T + 1, N))
    x[:, 0] = rng.standard_normal(T + 1)
    u = x[1:, :1] - 4.3 * x[:-1, :1]
    for k in range(T):
        x[k + 1, 1:] = a[1:] @ x[k] + u[k]
    y = x[:-1] @ c.T + u @ d.T + sensor * rng.standard_normal((T, P))
    found = StateSpace.from_factor(a, b, c, d, f).filter(y, u, x0=x[0], x0_cov=0.0)
    np.testing.assert_equal(np.asarray(found.nll), np.nan if sensor else 0)
    allowed = 1e-3 + 4 * np.diagonal(found.state_cov, 0, 1, 2) ** 0.5
    assert (np.abs(found.states - x[:-1]) < allowed).all()
    assert allowed.max() < 10


@pytest.mark.parametrize("kind", ["one noise", "twin sensors", "no noise"])
def test_a_broken_relation_is_off_the_support_unless_rounding_explains_it(kind):
    parts = matrices(2, kind)
    dense, model = Dense(parts), StateSpace.from_factor(*parts)
    broken = dense.y.copy()
    broken[20, 1] += 1e-4
    found = model.filter(broken, dense.u, **dense.start)
    assert found.nll == np.inf
    assert np.argmin(found.on_support) == 20
    close(found.states, model.filter(dense.y, dense.u, **dense.start).states, 1e-3)
    rounded = dense.y.round(5)
    assert model.filter(rounded, dense.u, **dense.start).nll == np.inf
    found = model.filter(rounded, dense.u, resolution=1e-5, **dense.start)
    close(found.nll, dense.nll()[0], 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_units_change_no_rank_and_no_estimate(kind):
    a, b, c, d, f = parts = matrices(4, kind)
    dense = Dense(parts, missing=0.1)
    x, y = np.array([[1e12], [1], [1e-12]]), np.array([[1e-12], [1e12]])
    scaled = StateSpace.from_factor(x * a / x.T, x * b, y * c / x.T, y * d, np.vstack([x, y]) * f)
    start = {"x0": x[:, 0] * dense.x0, "x0_cov": np.diag(x[:, 0] ** 2)}
    found = scaled.filter(dense.y * y.T, dense.u, **start)
    expected = StateSpace.from_factor(*parts).filter(dense.y, dense.u, **dense.start)
    np.testing.assert_array_equal(found.rank, expected.rank)
    assert np.isfinite(found.nll)
    close(found.states / x.T, expected.states, 1e-10)


def test_float32_and_batches():
    all_parts = [matrices(seed, kind) for seed in range(3) for kind in KINDS]
    records = [Dense(parts, missing=0.1) for parts in all_parts]
    columns = [
        *zip(*all_parts, strict=True),
        *zip(*((r.y, r.u, r.x0) for r in records), strict=True),
    ]
    arrays = [np.array(column, np.float32) for column in columns]
    arrays[-2][-1, 7] = np.nan

    def run(a, b, c, d, f, y, u, x0):
        return StateSpace.from_factor(a, b, c, d, f).filter(y, u, x0=x0, x0_cov=1)

    found = jax.device_get(jax.jit(jax.vmap(run))(*arrays))
    assert found.nll.dtype == found.states.dtype == np.float32
    nll, rank = zip(*(record.nll() for record in records[:-1]), strict=True)
    np.testing.assert_array_equal(found.rank[:-1].sum(1), rank)
    np.testing.assert_allclose(found.nll[:-1], nll, rtol=1e-4, atol=1e-3)
    assert np.isnan(member(found, -1).nll)
    assert np.isnan(member(found, -1).states).all()
    assert "float32[18, 40, 3]" in repr(found)


def differences(function, point, direction, step=1e-6):
    ends = [jax.tree.map(lambda a, d, s=s: a + s * d, point, direction) for s in (step, -step)]
    return (function(ends[0]) - function(ends[1])) / (2 * step)


def summary(parts, dense):
    """A number that depends on every result. The record moves with the model's support."""
    model = StateSpace.from_factor(*parts)
    y = model.simulate(jax.random.key(0), dense[0], dense[1])[1] + dense[2]
    found = model.filter(y, dense[0], x0=dense[1], x0_cov=dense[3])
    rest = (
        found.states,
        found.state_cov,
        found.predicted_cov,
        found.innovation_cov,
        found.next_cov,
    )
    return found.nll + found.conditional_nll / 2 + sum(jnp.sin(a).mean() for a in rest)


summary_gradient = jax.jit(jax.grad(summary))


@pytest.mark.parametrize("kind", ["full", "one noise", "no sensor noise", "unstable pivot"])
def test_filter_gradient_matches_finite_differences(kind):
    is_unstable = kind == "unstable pivot"
    parts = unstable_pivot() if is_unstable else matrices(5, kind)
    direction = matrices(6, "one noise" if is_unstable else kind)
    dense = Dense(parts, missing=0 if is_unstable else 0.15)
    record = (dense.u, dense.x0, 0 * dense.y, 0.0 if is_unstable else 1.0)
    gradient = summary_gradient(parts, record)
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    close(slope, differences(lambda p: summary(p, record), parts, direction), 1e-6)


def test_second_derivative_of_the_likelihood():
    parts, direction = matrices(5), matrices(6)
    dense = Dense(parts, missing=0.15)

    def nll(t):
        moved = jax.tree.map(lambda a, d: a + t * d, parts, direction)
        return StateSpace.from_factor(*moved).filter(dense.y, dense.u, **dense.start).nll

    slope = lambda t: jax.jvp(nll, (t,), (1.0,))[1]  # noqa: E731
    curvature = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,))[1])(0.0)
    close(curvature, (nll(1e-4) - 2 * nll(0.0) + nll(-1e-4)) / 1e-8, 1e-5)


@given(seed=st.integers(0, 10**6))
def test_steady_state_solves_the_riccati_equation(seed):
    a, _, c, _, f = parts = matrices(seed)
    cov = f @ f.T
    state_cov = linalg.solve_discrete_are(a.T, c.T, cov[:N, :N], cov[N:, N:], s=cov[:N, N:])
    output_cov = c @ state_cov @ c.T + cov[N:, N:]
    found = StateSpace.from_factor(*parts).to_innovations()
    close(found.state_cov, state_cov, 1e-10)
    close(found.cov, output_cov, 1e-10)
    close(found.gain, np.linalg.solve(output_cov, c @ state_cov @ a.T + cov[N:, :N]).T, 1e-10)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_innovations_form_has_the_same_output_spectrum(kind):
    a, b, c, d, f = matrices(7, kind)
    gain, cov = StateSpace.from_factor(a, b, c, d, f).to_innovations()
    equivalent = StateSpace.from_innovations(a, b, c, d, gain, cov)
    for z in np.exp([0j, 1j, 3j]):
        response = np.hstack([c @ np.linalg.inv(z * np.eye(N) - a), np.eye(P)])
        spectra = [
            response @ each @ response.conj().T for each in (np.asarray(equivalent.cov), f @ f.T)
        ]
        close(*spectra, 1e-10)


def test_an_undetectable_model_has_no_steady_state():
    _, b, _, d, f = matrices(0)
    found = StateSpace.from_factor(np.diag([0.5, 0.5, 2]), b, np.eye(P, N), d, f).to_innovations()
    assert not found.converged
    assert np.isnan(found.gain).all()


def steady_summary(parts):
    found = StateSpace.from_factor(*parts).to_innovations()
    return jnp.sin(found.gain).sum() + jnp.sin(found.cov).sum() + found.state_cov.sum()


steady_gradient = jax.jit(jax.grad(steady_summary))


@pytest.mark.parametrize("kind", ["full", "one noise"])
def test_steady_state_gradient_matches_finite_differences(kind):
    parts, direction = matrices(8, kind), matrices(9, kind)
    slope = sum(np.vdot(g, d) for g, d in zip(steady_gradient(parts), direction, strict=True))
    close(slope, differences(steady_summary, parts, direction), 1e-6)


def test_free_run_poles_and_impulse_response_agree_with_scipy_and_control():
    a, b, c, d, f = matrices(0)
    model, dense = StateSpace.from_factor(a, b, c, d, f), Dense((a, b, c, d, f))
    _, outputs, states = signal.dlsim((a, b, c, d, 1), dense.u, x0=dense.x0)
    found = model.simulate(None, dense.u, dense.x0)
    assert found[0].shape == (T + 1, N)
    close(found[0][:-1], states)
    close(found[1], outputs)
    close(model.predict(dense.y, dense.u, T, **dense.start), outputs)
    close(model.impulse_response(6)[..., 0], signal.dimpulse((a, b, c, d, 1), n=6)[1][0])
    close(np.poly(model.poles()).real, np.poly(a))
    assert (np.diff(np.abs(model.poles())) < 1e-12).all()
    system = model.to_control(0.25)
    assert system.dt == 0.25
    close(system(2.0), c @ np.linalg.solve(2 * np.eye(N) - a, b) + d)

    batch = jax.tree.map(lambda leaf: np.stack([leaf, 2 * leaf]), model)
    close(batch.poles()[1], 2 * model.poles())
    close(batch.impulse_response(6)[0], model.impulse_response(6))
    for block, expected in ((batch.Q, f[:N] @ f[:N].T), (batch.S, f[:N] @ f[N:].T)):
        close(block[1], 4 * expected)
    close(batch.R[0], f[N:] @ f[N:].T)
    with pytest.raises(ValueError, match="is a batch"):
        batch.filter(dense.y, dense.u)


def test_simulated_noise_has_the_joint_covariance_and_its_relations():
    a, _, c, _, f = matrices(0)
    f[:, 2:] = 0
    model = StateSpace(a, None, c, None, f @ f.T)
    x, y = map(np.asarray, model.simulate(jax.random.key(0), steps=40_000))
    noise = np.hstack([x[1:], y]) - x[:-1] @ np.vstack([a, c]).T
    close(noise.T @ noise / len(y), f @ f.T, 0.03)
    close(noise @ linalg.null_space(f.T), np.zeros((len(y), N + P - 2)), 1e-11)


def test_host_data_are_filtered_in_float64(x64_off):
    parts = matrices(0, "one noise")
    dense = Dense(parts)
    model = StateSpace.from_factor(*(part.tolist() for part in parts))
    found = model.filter(dense.y.tolist(), dense.u[:, 0], **dense.start)
    assert isinstance(found.states, np.ndarray)
    close(found.nll, dense.nll()[0], 1e-10)


Y, U = np.zeros((T, P)), np.zeros((T, M))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.filter(Y, U[1:]), "inputs has length 39.*trim"),
        (lambda m: m.filter(Y.T, U), "time must run down the rows"),
        (lambda m: m.filter(Y), "has 1 input"),
        (lambda m: m.filter(Y, U * np.nan), "inputs holds nan.*only outputs may be missing"),
        (lambda m: m.filter(Y + np.inf, U), "mark gaps with NaN"),
        (lambda m: m.filter(Y, U, x0=[0, 0]), "x0 has shape"),
        (lambda m: m.filter(Y, U, x0_cov=-1), "not negative"),
        (lambda m: m.predict(Y, U, steps=0), "at least 1"),
        (lambda m: m.simulate(U), "random key first"),
        (lambda m: m.simulate(None, U, steps=3), "give only one"),
        (lambda m: StateSpace.from_factor(1, None, 1, 0, [1, 1]).to_control(1), "without inputs"),
        (lambda m: m.to_control(0), "positive sampling time"),
        (lambda m: StateSpace(m.A, m.B, m.C, m.D, m.Q), r"w and v together.*\(5, 5\)"),
        (lambda m: StateSpace(m.A, m.B, m.C, m.D, -np.eye(5)), "not positive semidefinite"),
        (lambda m: StateSpace(m.A, m.C, m.C, 0, m.cov), r"B has shape \(2, 3\)"),
        (lambda m: StateSpace.from_factor(m.A, m.B, None, None, m.A).filter(Y), "no outputs"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(StateSpace.from_factor(*matrices(0)))
