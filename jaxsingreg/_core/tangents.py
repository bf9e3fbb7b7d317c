"""Values from a factorisation, derivatives from the mathematics.

Kernels compute values that autodiff never sees. A *carrier* is a plain expression for
the same quantity, usually a Gram matrix, too inaccurate to supply the value but with
the right derivative. XLA drops it unless a derivative is asked for.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

T = TypeVar("T")


def zero_tangent(value: T) -> T:
    def zero(leaf: jax.Array) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.zeros_like(leaf)
        return np.zeros(leaf.shape, jax.dtypes.float0)

    return jax.tree.map(zero, value)


def opaque(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` as a constant of differentiation."""

    @jax.custom_jvp
    def call(*args: Any) -> T:
        return function(*_trip_if_rules_are_lost(args))

    @call.defjvp
    def _(args: tuple[Any, ...], _tangents: Any) -> tuple[T, T]:
        result = call(*args)
        return result, zero_tangent(result)

    return call(*args)


def with_rule(rule: Callable[..., T], value: T, carrier: Any, *constants: Any) -> T:
    """`value`, whose tangent is `rule(value, carrier's tangent, *constants)`.

    The rule is handed the differentiable `value`, so it holds at every order.
    """

    @jax.custom_jvp
    def attach(value: T, carrier: Any, constants: tuple[Any, ...]) -> T:
        return _batched_with(value, (carrier, constants))

    @attach.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[T, T]:
        value = attach(*primals)
        return value, rule(value, tangents[1], *primals[2])

    return attach(value, carrier, constants)


def carried_by(value: T, carrier: T) -> T:
    """`value` with the derivatives of `carrier`."""
    return with_rule(lambda _, tangent: tangent, value, carrier)


# JAX takes a value's batch axis to be its tangent's, so it must have one if the carrier has.
@custom_vmap
def _batched_with(value: Any, _others: Any) -> Any:
    return value


@_batched_with.def_vmap
def _(size: int, batched: list[Any], value: Any, others: Any) -> tuple[Any, Any]:
    def with_axis(leaf: jax.Array, has_axis: bool) -> jax.Array:
        return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

    value = _batched_with(jax.tree.map(with_axis, value, batched[0]), others)
    return value, jax.tree.map(lambda _: True, value)


# Before 0.12, JAX discards the custom rules in a loop that is differentiated twice,
# which would turn our Hessians into zeros. Inside `custom_vmap` a rule survives.
@custom_vmap
def _trip_if_rules_are_lost(args: Any) -> Any:
    return _undifferentiable(args)


@_trip_if_rules_are_lost.def_vmap
def _(_size: int, batched: list[Any], args: Any) -> tuple[Any, Any]:
    return _trip_if_rules_are_lost(args), batched[0]


@jax.custom_jvp
def _undifferentiable(args: Any) -> Any:
    return args


@_undifferentiable.defjvp
def _(_primals: Any, _tangents: Any) -> Any:
    raise NotImplementedError(
        f"JAX {jax.__version__} loses derivative rules in a second derivative through "
        "scan, lax.map or fori_loop. Upgrade to JAX 0.12, use jax.vmap or "
        "jacfwd(jacfwd(...)), or take the Hessian inside the loop."
    )
