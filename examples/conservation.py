"""Train one network two ways on a reactor that conserves mass, and compare on new data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsingreg as jsr

NOISE, JITTER, FEATURES = 0.02, 1e-4, 16


class Score(NamedTuple):
    error: float
    """Root mean square distance from the true mean, on held-out inputs."""
    violation: float
    """The most that a prediction's total differs from the feed."""


def reactor(seed: int, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Inputs (feed, temperature, time); mean and noisy amounts of A → B → C."""
    rng = np.random.default_rng(seed)
    feed, temperature, time = x = rng.uniform([[1], [-1], [0]], [[2], [1], [3]], (3, rows))
    first, second = np.exp(temperature / 2), 0.3 * np.exp(temperature)
    a = np.exp(-first * time)
    b = first / (second - first) * (a - np.exp(-second * time))
    mean = (feed * [a, b, 1 - a - b]).T
    noise = NOISE * rng.standard_normal((rows, 2)) @ [[-1, 1, 0], [0, -1, 1]]
    return jnp.asarray(x.T), jnp.asarray(mean), jnp.asarray(mean + noise)


def train(model: Any, loss: Callable[[Any], jax.Array], steps: int) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    @eqx.filter_jit
    def step(model: Any, state: optax.OptState) -> tuple[Any, optax.OptState]:
        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(steps):
        model, state = step(model, state)
    return model


def compare(steps: int) -> tuple[Score, Score]:
    """The closed-form head; and a trained last layer and full-rank covariance with jitter."""
    x, _, y = reactor(0, 1000)
    new_x, truth, _ = reactor(1, 1000)
    features_key, last_key = jax.random.split(jax.random.key(0))
    features = eqx.nn.MLP(3, FEATURES, 32, 1, jnp.tanh, jnp.tanh, key=features_key)

    def score(predicted: jax.Array) -> Score:
        error = jnp.sqrt(jnp.mean((predicted - truth) ** 2))
        return Score(float(error), float(jnp.abs(predicted.sum(1) - new_x[:, 0]).max()))

    head = jsr.nn.RegressionHead(features, passthrough=True)
    head = train(head, lambda head: head.loss(x, y), steps)

    def predict(model: Any, x: jax.Array) -> jax.Array:
        return jax.vmap(model[1])(jnp.hstack([jax.vmap(model[0])(x), x]))

    def jittered_loss(model: Any) -> jax.Array:
        cov = model[2] @ model[2].T + JITTER * jnp.eye(3)
        return -jax.scipy.stats.multivariate_normal.logpdf(y, predict(model, x), cov).mean()

    usual = (features, eqx.nn.Linear(FEATURES + 3, 3, key=last_key), 0.1 * jnp.eye(3))
    usual = train(usual, jittered_loss, steps)
    return score(head.freeze(x, y).predict(new_x).mean), score(predict(usual, new_x))


if __name__ == "__main__":
    for steps in (400, 4000):
        for name, score in zip(("closed-form head", "jittered"), compare(steps), strict=True):
            print(f"{steps} steps, {name}: error {score.error:.2g}, law {score.violation:.2g}")
