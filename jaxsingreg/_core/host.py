"""The host rule: data that never touched JAX get float64 answers, as NumPy arrays."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.core
import numpy as np

from .mesh import outside_shard_map

P = ParamSpec("P")
T = TypeVar("T")

_widened = contextvars.ContextVar("widened", default=False)


def is_widened() -> bool:
    """Whether the current call runs in float64 only because of the host rule."""
    return _widened.get()


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def holds_jax(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def refuse_seed(key: Any) -> None:
    if isinstance(key, int | np.integer | np.random.Generator):
        raise TypeError(f"key is {key!r}, but must be a JAX key such as jax.random.key(0)")


def host_rule(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` at once and in float64 when no argument holds a JAX array.

    A concrete random key in the parameter named `key` does not count as one.
    """
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        given = dict(zip(names, args, strict=False)) | kwargs
        key = given.pop("key", None)
        refuse_seed(key)
        if is_traced(key) or holds_jax(given):
            return function(*args, **kwargs)
        # Inside a caller's jit, a staged call would be lowered after float64 is off again.
        with jax.core.eval_context(), outside_shard_map():
            if jax.config.read("jax_enable_x64"):
                return function(*args, **kwargs)
            with in_float64():
                return jax.tree.map(_to_numpy, function(*args, **kwargs))

    return wrapper


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    token = _widened.set(True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _widened.reset(token)


def _to_numpy(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, jax.Array) else leaf
