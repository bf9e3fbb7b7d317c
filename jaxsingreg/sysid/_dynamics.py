"""The parameters of a model, and the recursions that need no gain."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.arithmetic import apply, gram, norm, product, safe_sqrt, symmetric
from .._core.inputs import cast

_SHORT = 8


class Parameters(NamedTuple):
    """The arrays of a `StateSpace`.

    `memory` is `(n, p)` and says where the next state stores the outputs. It is zero
    unless the state is made of lagged measurements.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    cov_factor: Array
    state_offset: Array
    output_offset: Array
    x0: Array
    x0_std: Array
    memory: Array


def forcing(model: Parameters, inputs: Array) -> tuple[Array, Array]:
    """What the inputs and offsets add to each next state and to each output."""
    return (
        product(inputs, model.B.T) + model.state_offset[None],
        product(inputs, model.D.T) + model.output_offset[None],
    )


def step_product(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector` inside a loop over time, where a lane axis lets a short one fuse."""
    if len(vector) > _SHORT:
        return apply(matrix, vector)
    return apply(matrix[..., None], vector[..., None])[..., 0]


def spreads(model: Parameters, start: Array) -> tuple[Array, Array]:
    """A size for the uncertainty of each state and output, zero where none can arise.

    `start'start` is the covariance of the first state.
    """
    n = len(model.A)
    process, sensor = jnp.split(model.cov_factor, [n])
    # Noise reaches all it ever will within n steps. The sum of variances gives the scale.
    seed = gram(process.T) + gram(start)
    total = lax.fori_loop(1, n, lambda _, cov: _propagate(model.A, cov) + seed, seed)
    states = safe_sqrt(jnp.diagonal(total))
    return states, apply(jnp.abs(model.C), states) + norm(sensor.T)


def _propagate(matrix: Array, cov: Array) -> Array:
    return symmetric(product(product(matrix, cov), matrix.T))


@functools.partial(jax.jit, static_argnums=4)
def simulate(
    model: Parameters, key: Array | None, inputs: Array, x0: Array, dtype: np.dtype
) -> tuple[Array, Array]:
    model, inputs, x0 = cast((model, inputs, x0), dtype)
    drive, direct = forcing(model, inputs)
    if key is not None:
        draws = jax.random.normal(key, (len(inputs), model.cov_factor.shape[1]), dtype)
        process, sensor = jnp.split(product(draws, model.cov_factor.T), [len(x0)], axis=1)
        drive, direct = drive + process, direct + sensor
    last, states = lax.scan(lambda x, push: (step_product(model.A, x) + push, x), x0, drive)
    return jnp.concatenate([states, last[None]]), product(states, model.C.T) + direct


@functools.partial(jax.jit, static_argnums=4)
def look_ahead(
    model: Parameters, inputs: Array, states: Array, covs: Array | None, steps: int
) -> tuple[Array, Array | None]:
    """Turn one-step predictions of the states into `steps`-step ones of the outputs."""
    model, inputs = cast((model, inputs), states.dtype)
    process, sensor = (gram(rows.T) for rows in jnp.split(model.cov_factor, [len(model.A)]))
    drive, direct = forcing(model, inputs)
    each = jax.vmap(_propagate, (None, 0))

    def later(_: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        # Row k moves to row k + 1. The first row has no earlier data to give up.
        states, covs = now
        states = states.at[1:].set(product(states[:-1], model.A.T) + drive[:-1])
        if covs is not None:
            covs = covs.at[1:].set(each(model.A, covs[:-1]) + process[None])
        return states, covs

    states, covs = lax.fori_loop(1, min(steps, len(inputs)), later, (states, covs))
    outputs = product(states, model.C.T) + direct
    return outputs, None if covs is None else each(model.C, covs) + sensor[None]


@functools.partial(jax.jit, static_argnums=1)
def impulse_response(model: Parameters, steps: int) -> Array:
    def single(a: Array, b: Array, c: Array, d: Array) -> Array:
        _, later = lax.scan(lambda x, _: (product(a, x), product(c, x)), b, length=steps - 1)
        return jnp.concatenate([d[None], later])

    return jnp.vectorize(single, signature="(n,n),(n,m),(p,n),(p,m)->(t,p,m)")(*model[:4])


@jax.jit
def poles(transition: Array) -> Array:
    finite = jnp.isfinite(transition).all((-2, -1))
    values = jnp.linalg.eigvals(jnp.where(finite[..., None, None], transition, 0))
    values = jnp.take_along_axis(values, jnp.argsort(-jnp.abs(values)), -1)
    return jnp.where(finite[..., None], values, jnp.nan)
