"""The estimator inside differentiable models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import MCMC, NUTS

import jaxsingreg as jsr

from .helpers import close, system, textbook

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _libraries_promote_freely():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.usefixtures("x64_off")
def test_dead_relu_features_in_float32():
    x, y = (jnp.asarray(a) for a in system(0, 60, 2, 3, 2))
    head = jsr.nn.RegressionHead(
        eqx.nn.MLP(2, 8, 8, 1, final_activation=jax.nn.relu, key=KEY), passthrough=True
    )
    loss_and_gradient = eqx.filter_jit(eqx.filter_value_and_grad(lambda head: head.loss(x, y)))
    for dead in (4, 8):
        bias = jnp.where(jnp.arange(8) < dead, -100.0, 0.1)
        head = eqx.tree_at(lambda head: head.features.layers[-1].bias, head, bias)
        loss, gradient = loss_and_gradient(head)
        design = np.column_stack([head.regressors(x), np.ones(60)])
        close(loss, textbook(design, np.asarray(y, float), 2)[2] / 60, 1e-4)
        assert np.isfinite(optax.tree.norm(gradient))
        assert not gradient.features.layers[-1].bias[:dead].any()


def test_frozen_head_predicts_a_singular_normal():
    x, y = system(0, 30, 2, 3, 2)
    head = jsr.nn.RegressionHead(jnp.tanh, passthrough=True)
    frozen = head.freeze(x, y)
    close(-frozen.predict(x).log_prob(y).sum(), frozen.fit.nll)
    assert frozen(x[0]).rank == 2
    close(frozen(x[0]).mean, frozen.predict(x).mean[0])
    with pytest.raises(ValueError, match="at least 8"):
        head.loss(x[:7], y[:7])


def test_inside_a_numpyro_model():
    rng = np.random.default_rng(0)
    time = np.linspace(0, 3, 60)
    left = np.exp(-0.7 * time) + 0.02 * rng.standard_normal(60)
    y = np.column_stack([left, 1 - left])
    z = 1.5 * rng.standard_normal((200, 1)) * [1, -1]

    def model():
        rate = numpyro.sample("rate", dist.LogNormal(0.0, 1.0))
        numpyro.factor("profile", -jsr.fit(jnp.exp(-rate * time), y, intercept=True).nll)
        spread = numpyro.sample("spread", dist.HalfNormal(10.0))
        noise = jsr.SingularNormal(0, spread**2 * np.array([[1.0, -1], [-1, 1]]))
        numpyro.factor("noise", noise.log_prob(z).sum())

    sampler = MCMC(NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False)
    # Outside a jit, numpyro would compile the model again for each stage of its set-up.
    draws = jax.jit(lambda key: sampler.run(key) or sampler.get_samples())(KEY)

    rates = np.linspace(0.5, 0.9, 400)
    designs = (np.column_stack([np.exp(-rate * time), time**0]) for rate in rates)
    log_density = np.array([-textbook(x, y, 1)[2] for x in designs]) - np.log(rates) ** 2 / 2
    weights = np.exp(log_density - log_density.max()) / rates
    mean = np.average(rates, weights=weights)
    close(draws["rate"].mean(), mean, 0.01)
    close(draws["rate"].std(), np.average((rates - mean) ** 2, weights=weights) ** 0.5, 0.15)
    close(draws["spread"].mean(), np.sqrt((z[:, 0] ** 2).mean()), 0.02)
