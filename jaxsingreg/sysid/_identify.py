"""Fit state-space models by regression: Section 6 of Kuntz and Rawlings."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .._core.arithmetic import apply, pad_to, product
from .._core.host import host_rule
from .._core.inputs import as_flag, cast
from .._core.results import describe
from .._regression.fit import fit
from .._regression.result import Fit
from ._dynamics import Parameters
from ._excitation import allow_for_rest, raise_if_poor, summarise
from ._model import StateSpace
from ._records import Regression, as_order, lagged_rows, measured_rows


class Identification(eqx.Module):
    """A fitted model and the regression behind it.

    Attributes
    ----------
    model
        The `StateSpace`.
    fit
        The `Fit`, with the noise rank, the exact relations and the likelihood.
    regressors
        The name of each column of `fit.coef`, such as `"u0[k-1]"`.
    unidentified
        Orthonormal combinations of the `regressors` that never varied, then zero rows.
        Adding one to a row of `fit.coef` gives a model that fits these data as well.
        Inputs count as known to about four digits, so this can hold more directions than
        `fit.coef_null_space`. It is a constant of differentiation.
    """

    model: StateSpace
    fit: Fit
    regressors: tuple[str, ...] = eqx.field(static=True)
    unidentified: Float[Array, "*batch r r"]
    _spread: Array

    @property
    def excited(self) -> Bool[Array, "*batch"]:
        """Whether the data determine every coefficient."""
        return (self.unidentified == 0).all((-2, -1))

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether the data are `excited` and the fit raises no flag."""
        return self.excited & self.fit.ok

    def check(self) -> "Identification":
        """Raise `ValueError` with cause and remedy unless `ok`. Call it outside `jax.jit`."""
        self.fit.check()
        raise_if_poor(self.unidentified, self._spread, self.regressors)
        return self

    def __repr__(self) -> str:
        return describe(self, "ok", "excited", "model", "fit")


@host_rule
def fit_state_space(
    states: Any, inputs: Any = None, outputs: Any = None, **fit_options: Any
) -> Identification:
    """Fit a `StateSpace` to measured states, regressing `(x[k+1], y[k])` on `(x[k], u[k])`.

    Parameters
    ----------
    states, inputs, outputs
        `(T + 1, n)`, `(T, m)` and `(T, p)`; a surplus last input or output is ignored.
        A list of arrays is a list of experiments, which may differ in length.
    **fit_options
        As for `jaxsingreg.fit`, whose responses are the states and then the outputs.
        `intercept=True` gives the model offsets. `weights` holds one weight per step,
        and is a list for several experiments.
    """
    rows = measured_rows(states, inputs, outputs, fit_options.pop("weights", None))
    n = rows.x.shape[1] - rows.inputs
    names = _names("x", n, "k") + _names("u", rows.inputs, "k")
    return _identify(rows, names, n, False, fit_options)


@host_rule
def fit_arx(
    outputs: Any, inputs: Any = None, *, lags: int, feedthrough: bool = True, **fit_options: Any
) -> Identification:
    """Fit a `StateSpace` whose state is `(y[k-1], u[k-1], y[k-2], …, u[k-lags])`.

    Only the outputs are regressed, so `fit` is the ARX model. The rest of the state
    equation shifts the lags along, exactly and without noise.

    Parameters
    ----------
    outputs, inputs
        `(T, p)` and `(T, m)`. A list of arrays is a list of experiments, which may differ
        in length. The first `lags` samples of each only supply its first state.
    lags
        How many past outputs and inputs the state holds.
    feedthrough
        Whether `y[k]` may depend on `u[k]`. Turn it off if `u[k]` reacts to `y[k]`.
    **fit_options
        As for `jaxsingreg.fit`. `intercept=True` gives the model offsets. `weights`
        holds one weight per sample, and is a list for several experiments.
    """
    lags, direct = as_order("lags", lags), as_flag("feedthrough", feedthrough)
    constant = as_flag("intercept", fit_options.get("intercept", False))
    weights = fit_options.pop("weights", None)
    rows = lagged_rows(outputs, inputs, weights, "lags", lags, direct, constant)
    signals = (("y", rows.y.shape[1]), ("u", rows.inputs))
    past = [name for k in range(lags) for each in signals for name in _names(*each, f"k-{k + 1}")]
    names = (*past, *_names("u", direct * rows.inputs, "k"))
    return _identify(rows, names, len(past), True, fit_options)


def _names(letter: str, count: int, time: str) -> tuple[str, ...]:
    return tuple(f"{letter}{index}[{time}]" for index in range(count))


def _identify(
    rows: Regression, names: tuple[str, ...], n: int, lagged: bool, options: dict[str, Any]
) -> Identification:
    by_default = options.get("rtol") is None
    if by_default:
        options["rtol"] = rows.rtol
    result = fit(rows.x, rows.y, weights=rows.weights, **options)
    centred = bool(options.get("intercept", False))
    loose = np.array([name.startswith("u") for name in names]) * rows.input_rtol
    data = (rows.x, rows.weights, options["rtol"], loose)
    found = _to_model(result, data, np.bool_(by_default), n, rows.inputs, lagged, centred)
    return Identification(StateSpace._assemble(found[0]), found[1], names, *found[2:])


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _to_model(
    result: Fit, data: tuple, by_default: Array, n: int, m: int, lagged: bool, centred: bool
) -> tuple[Parameters, Fit, Array, Array]:
    """The model, its fit, the directions at rest, and the regressors' spread."""
    dtype, at_rest = result.coef.dtype, result.coef_null_space
    mean = spread = result.coef[0]
    if len(at_rest):
        x, weights, rtol, loose = cast(data, dtype)
        # This never holds, but keeps two batched factorisations from running at once.
        x = jnp.where((result.status < 0) & (result._whitener[0, 0] > 0), 0, x)
        design = summarise(x, weights, centred, jnp.asarray(rtol, dtype), loose)
        mean, spread = design.moments.mean, design.spread
        if m:
            result, at_rest = allow_for_rest(result, design, by_default)

    coef, constant, factor = result.coef, result.intercept, result.cov_factor
    p = len(coef) - (0 if lagged else n)
    coef, memory = pad_to(coef, len(coef), n + m), np.zeros((n, p), dtype)
    if lagged:
        # The next state is y[k], then u[k], then all but the oldest of the present state.
        memory, shift = np.eye(n, p, dtype=dtype), np.zeros((n + p, n + m), dtype)
        shift[:n, :n], shift[:n, n:] = np.eye(n, k=-p - m), np.eye(n, m, k=-p)
        copies = jnp.asarray(np.concatenate([memory, np.eye(p, dtype=dtype)]))
        coef, constant = product(copies, coef) + shift, apply(copies, constant)
        factor = product(copies, factor)
    blocks = coef[:n, :n], coef[:n, n:], coef[n:, :n], coef[n:, n:]
    offsets, start = (constant[:n], constant[n:]), (mean[:n], spread[:n])
    model = Parameters(*blocks, factor, *offsets, *start, jnp.asarray(memory))
    return model, result, lax.stop_gradient(at_rest), spread
