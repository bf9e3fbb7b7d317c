import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsingreg as jsr

from .helpers import close, cpu_mesh, textbook

KEY = jax.random.key(0)


def trial(key):
    draws = jax.random.normal(key, (2,))
    return {"draws": draws, "positive": draws[0] > 0, "log": jnp.log(draws[1])}


@pytest.fixture
def expected():
    return jax.device_get(jax.vmap(lambda i: trial(jax.random.fold_in(KEY, i)))(np.arange(101)))


@pytest.mark.optimised
@pytest.mark.parametrize(("batch_size", "devices"), [(None, 0), (7, 0), (30, 4)])
def test_draws_depend_on_neither_batch_nor_devices(expected, batch_size, devices):
    options = {"batch_size": batch_size, "mesh": cpu_mesh(4) if devices else None}
    results = jsr.monte_carlo(trial, KEY, 101, **options)
    jax.tree.map(np.testing.assert_array_equal, results, expected)

    summary = jsr.monte_carlo(trial, KEY, 101, reduce=True, **options)
    for name, values in expected.items():
        count = np.isfinite(values).sum(0)
        close(summary.mean[name], np.nanmean(values, 0))
        close(summary.std[name], np.nanstd(values, 0, ddof=1))
        close(summary.stderr[name], np.nanstd(values, 0, ddof=1) / np.sqrt(count))
        np.testing.assert_array_equal(
            [summary.count[name], summary.nonfinite[name]], [count, 101 - count]
        )
    assert 30 < summary.nonfinite["log"] < 70


def test_compiles_once_yet_sees_a_changed_variable(caplog):
    def scaled(key):
        return scale * jax.random.normal(key) + shift

    results = []
    with jax.log_compiles():
        for scale, shift in ((1.0, jnp.float64(0)), (1.0, jnp.float64(5)), (2.0, jnp.float64(0))):  # noqa: B007
            results.append(jsr.monte_carlo(scaled, KEY, 10, batch_size=3))
    assert sum("Compiling" in m and "_run_batch" in m for m in caplog.messages) == 2
    close(results[1:], [results[0] + 5, 2 * results[0]])


def test_can_be_differentiated(expected):
    def total(scale):
        def scaled(key):
            return scale * trial(key)["draws"]

        summary = jsr.monte_carlo(scaled, KEY, 101, batch_size=30, reduce=True)
        return summary.std[0] + jsr.monte_carlo(scaled, KEY, 101, batch_size=30).sum()

    close(
        jax.jit(jax.grad(total))(1.0), expected["draws"][:, 0].std(ddof=1) + expected["draws"].sum()
    )


@pytest.mark.optimised
@pytest.mark.usefixtures("x64_off")
def test_float32_moments_over_a_hundred_million_replicates():
    def offset_uniform(key):
        return 1000 + (jax.random.key_data(key)[0] >> 24) / 256

    summary = jsr.monte_carlo(offset_uniform, KEY, 10**8, reduce=True)
    assert summary.count == 10**8
    assert abs(summary.mean - (1000 + 255 / 512)) < 4 * summary.stderr
    close(summary.std, np.sqrt((1 - 256**-2) / 12), 2e-4)


def test_refuses_results_that_cannot_fit():
    with pytest.raises(MemoryError, match="reduce=True"):
        jsr.monte_carlo(lambda key: jax.random.normal(key, (1000, 1000)), KEY, 10**9)


@pytest.mark.parametrize("reduce", [False, True])
def test_ctrl_c_hands_over_the_finished_replicates(expected, monkeypatch, capsys, reduce):
    def interrupt_third_batch(bar, count):
        bar.n += count
        if bar.n > 14:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", interrupt_third_batch)
    with pytest.raises(jsr.Interrupted) as stopped:
        jsr.monte_carlo(trial, KEY, 101, batch_size=7, reduce=reduce, progress=True)
    assert stopped.value.completed == 21
    result, draws = stopped.value.result, expected["draws"][:21]
    close(*((result.mean["draws"], draws.mean(0)) if reduce else (result["draws"], draws)))
    assert "replicates" in capsys.readouterr().err


def test_random_systems_are_recovered():
    def study(key):
        system_key, x_key, y_key = jax.random.split(key, 3)
        system = jsr.random_system(system_key, 2, 4, rank=2)
        x = jax.random.normal(x_key, (10, 2))
        fit = jsr.fit(x, jsr.simulate(y_key, x, *system, intercept=3.0), intercept=True)
        ratio = jnp.trace(fit.cov) / jnp.trace(system.cov)
        return fit.rank, fit.coef - system.coef, fit.intercept - 3, ratio - 0.7, system.cov

    with jax.set_mesh(cpu_mesh(4)):
        summary = jsr.monte_carlo(study, KEY, 20_000, mesh=cpu_mesh(4), reduce=True)
    assert (summary.mean[0], summary.std[0]) == (2, 0)
    for mean, error in zip(summary.mean[1:4], summary.stderr[1:4], strict=True):
        assert (np.abs(mean) < 4 * error).all()
    # Each of two eigenvalues has mean 15 / (16 ln 2), spread evenly over four responses.
    close(summary.mean[4], np.eye(4) * 15 / (32 * np.log(2)), 0.03)


@pytest.mark.parametrize("rows", [5, 12])
def test_estimates_drawn_directly_match_brute_force(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 2)) @ [[1, 0, 1], [0.5, 1, 1.5]] + 5
    coef, factor = rng.standard_normal((4, 3)), rng.standard_normal((4, 3))
    design = jsr.FixedDesign(x, intercept=True)
    noise = jsr.SingularNormal.from_factor(0, factor)
    fits = jsr.monte_carlo(lambda k: design.sample_fit(k, coef, noise, intercept=2.0), KEY, 3000)
    rank = min(3, rows - 3)
    assert {*fits.rank} == {rank}
    assert {*fits.x_rank, *fits.nobs} == {3, rows}

    ys = x @ coef.T + 2 + rng.standard_normal((3000, rows, 3)) @ factor.T
    brute = [textbook(x - x.mean(0), y - y.mean(0), rank) for y in ys]
    slopes, covs, nlls = map(np.array, zip(*brute, strict=True))
    constants = ys.mean(1) - slopes @ x.mean(0)
    for ours, theirs in (
        (fits.coef, slopes),
        (fits.cov, covs),
        (fits.nll, nlls),
        (fits.intercept, constants),
    ):
        assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4
    close(*(np.corrcoef(a.reshape(3000, -1).T) for a in (fits.coef, slopes)), 0.1)
