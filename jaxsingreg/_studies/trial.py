"""A user's trial, traced afresh for every study but compiled only when it has changed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params


class Trial:
    """The program of `trial(key)`, equal to any other with the same operations.

    Caching on the function, as `jax.jit` does, would silently repeat the first study when
    a loop changes a variable that the trial reads.
    """

    def __init__(self, jaxpr: Jaxpr, shapes: Any) -> None:
        self._jaxpr, self.shapes = jaxpr, shapes
        self._identity = (jax.tree.structure(shapes), _operations(jaxpr))

    @classmethod
    def trace(
        cls, trial: Callable[[Array], Any], key: jax.ShapeDtypeStruct
    ) -> tuple["Trial", list[Any]]:
        """The trial, and the arrays that it closes over."""
        closed, shapes = jax.make_jaxpr(lambda key: trial(key), return_shape=True)(key)
        return cls(closed.jaxpr, shapes), list(closed.consts)

    def __call__(self, constants: list[Any], key: Array) -> Any:
        leaves = jax.core.eval_jaxpr(self._jaxpr, constants, key)
        return jax.tree.unflatten(self._identity[0], leaves)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and self._identity == other._identity

    def result_bytes(self) -> int:
        return sum(map(_bytes, jax.tree.leaves(self.shapes)))

    def working_bytes(self) -> int:
        """A generous estimate of the memory that one replicate needs."""
        return max(_working_bytes(self._jaxpr, self._jaxpr.invars), self.result_bytes(), 1)


def _operations(jaxpr: Jaxpr) -> tuple[Any, ...]:
    """A hashable description. Nested programs compare by identity, which errs safely."""
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    return (
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        *(
            (eqn.primitive, tuple(eqn.params.items()), tuple(map(name, eqn.invars + eqn.outvars)))
            for eqn in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize if hasattr(array, "dtype") else 0


def _working_bytes(jaxpr: Jaxpr, varying: list[Any]) -> int:
    """The most bytes alive at once among the values that depend on `varying`."""
    last_use = {
        atom: i
        for i, eqn in enumerate(jaxpr.eqns)
        for atom in eqn.invars
        if not isinstance(atom, Literal)
    }
    alive, peak = dict.fromkeys(varying, 0), 0
    for index, eqn in enumerate(jaxpr.eqns):
        if not any(not isinstance(atom, Literal) and atom in alive for atom in eqn.invars):
            continue
        alive |= {var: _bytes(var.aval) for var in eqn.outvars}
        nested = (_working_bytes(inner, inner.invars) for inner in jaxprs_in_params(eqn.params))
        peak = max(peak, sum(alive.values()) + max(nested, default=0))
        alive = {var: size for var, size in alive.items() if last_use.get(var, np.inf) > index}
    return peak
