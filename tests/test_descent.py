import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsingreg as jsr

from .helpers import close, member, system, textbook

KEY = jax.random.key(0)


def problems(count, rows, n, p):
    """Every rank of x and of the noise, uneven spectra, and units spread over 1e±6."""
    rng = np.random.default_rng(p)

    def mixing(side):
        sizes = 10 ** rng.uniform(-1, 0, (count, side, 1))
        used = np.arange(side)[:, None] < rng.integers(0, side + 1, (count, 1, 1))
        return used * sizes * rng.standard_normal((count, side, side))

    x = rng.standard_normal((count, rows, n)) @ mixing(n)
    y = x @ rng.standard_normal((count, n, p)) + rng.standard_normal((count, rows, p)) @ mixing(p)
    return [a * 10 ** rng.uniform(-6, 6, (count, 1, a.shape[2])) for a in (x, y)]


@pytest.mark.optimised
@pytest.mark.parametrize("support", ["detected", "free"])
def test_1000_problems_reach_the_closed_form(support):
    x, y = problems(1000, 30, 4, 10)
    # Fewer responses, at no further compilation: the rest are zero.
    y *= np.arange(10) <= np.arange(1000)[:, None, None] % 10
    ends = [
        member(jsr.descend(a, b, jax.random.key(i), support=support), ...)
        for i, (a, b) in enumerate(zip(x, y, strict=True))
    ]
    ends = jax.tree.map(lambda *a: np.stack(a), *ends)
    fits = member(jax.vmap(jsr.fit)(x, y), ...)

    scale = np.sqrt((y**2).mean(1))
    scale = np.where(scale > 0, scale, np.where(y.any((1, 2)), scale.max(1), 1)[:, None])
    fitted = np.abs(x @ (ends.coef - fits.coef).mT / scale[:, None]).max((1, 2))
    cov, reached = (a.cov / scale[:, None] / scale[..., None] for a in (fits, ends))
    spread = np.abs(reached - cov).max((1, 2)) / (np.abs(cov).max((1, 2)) + 1e-100)
    right = (fitted < 1e-5) & (spread < 1e-5)
    assert set(fits.rank) == set(range(11))
    assert (right & ends.converged).mean() >= 0.99
    assert not ends.converged[~right].any()


def test_adam_with_a_schedule_and_an_intercept():
    x, y = system(0, 40, 3, 4, 2)
    x, y = x + 1000, y - 50
    adam = optax.adam(optax.cosine_decay_schedule(0.2, 2000))
    end = jsr.descend(x, y, KEY, intercept=True, support="free", optimizer=adam, max_steps=2000)
    coef, cov, nll = textbook(np.column_stack([x, np.ones(40)]), y, 2)
    assert end.converged
    close(np.column_stack([end.coef, end.intercept]), coef, 1e-6)
    close(end.cov, cov, 1e-6)
    close(end.nll, nll, 1e-6)
    assert end.history.nll.shape == (2001,)
    assert end.history.nll[0] > nll + 10
    assert end.history.grad_norm[0] > 0.1 > 1e-6 > end.history.grad_norm[end.steps]


def test_truncated_rank_in_float32_and_unfinished_descents():
    x, y = (a.astype("f4") for a in system(1, 40, 3, 4, 4, (3,)))
    y[1, 0, 0], y[2, :, 1:] = np.nan, y[2, :, :1]

    def run(x, y, max_steps):
        return jsr.descend(x, y, KEY, rank=2, support="free", max_steps=max_steps)

    ends = jax.vmap(run, (0, 0, None))(x, y, 200)
    assert ends.converged.tolist() == [True, False, True]
    assert ends.rank.tolist() == [2, 0, 1]
    assert np.isnan(ends.nll[1])
    close(ends.cov[0], jsr.fit(x[0], y[0], rank=2).cov, 5e-3)


def test_descent_without_the_support_constraint_runs_away():
    x, y = system(0, 40, 2, 3, 1)
    fit = jsr.fit(x, y)
    residuals = fit.residuals(x, y)

    def unconstrained(factor):
        variance = factor @ factor
        return 20 * (
            jnp.log(2 * np.pi * variance) + ((residuals @ factor) ** 2).mean() / variance**2
        )

    def step(state, _):
        factor, memory = state
        update, memory = adam.update(jax.grad(unconstrained)(factor), memory)
        return (factor + update, memory), unconstrained(factor)

    start, adam = fit.cov_factor[:, 0] + 1e-6 * fit.relations[0], optax.adam(0.01)
    with jax.numpy_dtype_promotion("standard"):
        (factor, _), values = jax.lax.scan(step, (start, adam.init(start)), length=300)
    close(values[0], fit.nll, 1e-9)
    assert values.min() < fit.nll - 40
    assert jsr.nll(fit.coef, np.outer(factor, factor), x, y) == np.inf


def test_verify_accepts_the_closed_form_alone():
    x, y = system(2, 40, 3, 4, 2)
    x[:, 2] = 2 * x[:, 0]
    y = x @ np.ones((3, 4)) + system(2, 40, 0, 4, 2)[1]
    fit = member(jsr.fit(x, y), ...)

    def check(coef=fit.coef, cov=fit.cov):
        return jsr.verify(x, y, KEY, estimate=(coef, cov))

    right = check(fit.coef + fit.coef_null_space[0])
    assert right.ok
    assert max(right.coef_error, right.cov_error, right.grad_norm) < 1e-7
    close(right.min_curvature, 0.88, 0.14)

    unbiased = check(cov=fit.cov * 40 / 38)
    close(unbiased.cov_error, 2 / 38, 1e-5)
    close(unbiased.nll_gap, 40 * (np.log(40 / 38) - 2 / 40), 1e-6)
    inside, outside = (
        check(fit.coef + 1e-3 * v[:, None]) for v in (fit.support[:, 0], fit.relations[0])
    )
    assert 0 < inside.nll_gap < outside.nll_gap == np.inf
    padded = check(cov=fit.cov + 1e-9 * np.eye(4))
    assert not any(result.ok for result in (unbiased, inside, outside, padded))


def test_verify_tells_a_saddle_from_the_minimum():
    x, y = system(3, 40, 2, 3, 3)
    y /= np.sqrt((y**2).mean(0))
    coef, cov, _ = textbook(x, y, 3)
    values, vectors = np.linalg.eigh(cov)
    second, first = (
        jsr.verify(x, y, KEY, rank=1, estimate=(coef, values[i] * np.outer(*[vectors[:, i]] * 2)))
        for i in (1, 2)
    )
    assert first.ok
    assert second.grad_norm < 1e-12
    close(second.min_curvature, 0.75 * (1 - values[2] / values[1]), 1e-8)
    assert not second.ok


@pytest.mark.usefixtures("x64_off")
def test_verify_on_host_data():
    result = jsr.verify(*system(4, 30, 2, 3, 1), KEY, intercept=True)
    assert result.ok
    assert result.nll_gap.dtype == np.float64


def test_bad_arguments():
    x, y = system(0, 10, 2, 2, 1)
    with pytest.raises(ValueError, match="detected"):
        jsr.descend(x, y, KEY, support="all")
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        jsr.descend(x, y, 0)
    with pytest.raises(TypeError, match="optax"):
        jsr.descend(x, y, KEY, optimizer=optax.adam)
    with pytest.raises(TypeError, match="coef, cov"):
        jsr.verify(x, y, KEY, estimate=np.eye(2))
