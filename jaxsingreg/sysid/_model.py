"""A linear state-space model whose noise may be singular."""

import math
import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float

from .._core.extras import needs_extra
from .._core.host import host_rule
from .._core.inputs import (
    Data,
    as_columns,
    as_count,
    as_flag,
    as_resolution,
    as_rtol,
    as_vector,
    cutoff_for,
    working_dtype,
)
from .._core.results import check_single, describe
from .._distributions.covariance import cov_of_factor
from . import _dynamics
from ._dynamics import Parameters
from ._kalman import Filtered, Innovations, recursion_cutoff, run_filter, steady_state
from ._matrices import as_parameters, start_factor
from ._records import check_complete, check_length


class StateSpace(eqx.Module):
    """`x[k+1] = A x[k] + B u[k] + w[k]`, `y[k] = C x[k] + D u[k] + v[k]`.

    The noise `(w, v)` is white and normal. Its joint covariance may be singular.

    Parameters
    ----------
    A, B, C, D
        `(n, n)`, `(n, m)`, `(p, n)` and `(p, m)`. `None` for `B` or `C` means no inputs
        or no outputs; `None` or 0 for `D` means zeros. A vector is a single input's
        column or a single output's row.
    cov
        The `(n + p, n + p)` covariance `[[Q, S], [S', R]]` of `(w, v)`.
    state_offset, output_offset
        Constants added to the two equations.

    Attributes
    ----------
    cov_factor
        `F` with `cov = F F'`.
    x0, x0_std
        Where `simulate` and `filter` start by default, and how unsure of it `filter` is.
        Both are zero, except in a fitted model, where they describe the states fitted.

    Examples
    --------
    >>> from jaxsingreg import sysid
    >>> model = sysid.StateSpace.from_innovations(0.5, 1, 1, 0, gain=0.2, cov=1)
    >>> print(model.impulse_response(4).ravel())
    [0.   1.   0.5  0.25]
    """

    A: Float[Array, "*batch n n"]
    B: Float[Array, "*batch n m"]
    C: Float[Array, "*batch p n"]
    D: Float[Array, "*batch p m"]
    cov_factor: Float[Array, "*batch n+p k"]
    state_offset: Float[Array, "*batch n"]
    output_offset: Float[Array, "*batch p"]
    x0: Float[Array, "*batch n"]
    x0_std: Float[Array, "*batch n"]
    _memory: Array

    def __init__(
        self,
        A: Any,
        B: Any,
        C: Any,
        D: Any,
        cov: Any,
        *,
        state_offset: Any = 0,
        output_offset: Any = 0,
    ) -> None:
        _store(self, as_parameters((A, B, C, D), (state_offset, output_offset), cov=cov))

    @classmethod
    def from_factor(
        cls,
        A: Any,
        B: Any,
        C: Any,
        D: Any,
        factor: Any,
        *,
        state_offset: Any = 0,
        output_offset: Any = 0,
    ) -> "StateSpace":
        """The model with `(w, v) = factor @ e` for standard normal `e`.

        `factor` is `(n + p, k)` for any `k`. It resolves smaller noise than a covariance.
        """
        return cls._assemble(as_parameters((A, B, C, D), (state_offset, output_offset), factor))

    @classmethod
    def from_innovations(
        cls,
        A: Any,
        B: Any,
        C: Any,
        D: Any,
        gain: Any,
        cov: Any,
        *,
        state_offset: Any = 0,
        output_offset: Any = 0,
    ) -> "StateSpace":
        """The model with `w = gain @ v`, for an `(n, p)` gain and the `(p, p)` `cov` of `v`.

        This is equation (16) of Kuntz and Rawlings.
        """
        offsets = (state_offset, output_offset)
        return cls._assemble(as_parameters((A, B, C, D), offsets, cov=cov, gain=gain))

    @classmethod
    def _assemble(cls, parameters: Parameters) -> "StateSpace":
        self = object.__new__(cls)
        _store(self, parameters)
        return self

    @property
    @host_rule
    def cov(self) -> Float[Array, "*batch n+p n+p"]:
        """The joint covariance of `(w, v)`."""
        return cov_of_factor(self.cov_factor)

    @property
    def Q(self) -> Float[Array, "*batch n n"]:
        """The covariance of `w`."""
        n = self.A.shape[-1]
        return self.cov[..., :n, :n]

    @property
    def R(self) -> Float[Array, "*batch p p"]:
        """The covariance of `v`."""
        n = self.A.shape[-1]
        return self.cov[..., n:, n:]

    @property
    def S(self) -> Float[Array, "*batch n p"]:
        """The covariance of `w` with `v`."""
        n = self.A.shape[-1]
        return self.cov[..., :n, n:]

    @host_rule
    def poles(self) -> Complex[Array, "*batch n"]:
        """The eigenvalues of `A`, largest modulus first."""
        return _dynamics.poles(self.A)

    @host_rule
    def impulse_response(self, steps: int) -> Float[Array, "*batch steps p m"]:
        """`D, C B, C A B, …`: the outputs after a unit pulse in each input."""
        return _dynamics.impulse_response(_arrays(self), as_count("steps", steps))

    @host_rule
    def simulate(
        self, key: Array | None, inputs: Any = None, x0: Any = None, *, steps: int | None = None
    ) -> tuple[Float[Array, "T+1 n"], Float[Array, "T p"]]:
        """Run the model freely, seeing no measurements. Returns the states and outputs.

        Parameters
        ----------
        key
            A random key, or `None` for the response without noise.
        inputs
            `(T, m)`.
        x0
            The first state; by default `self.x0`.
        steps
            `T`, for a model without inputs.
        """
        model = _single(self)
        if key is not None and (
            not hasattr(key, "dtype") or jnp.issubdtype(key.dtype, np.floating)
        ):
            raise TypeError("simulate takes a random key first, or None for a run without noise")
        if inputs is None and steps is None and not model.B.shape[1]:
            raise ValueError("this model has no inputs, so give the length of the run as steps")
        length = None if steps is None else as_count("steps", steps)
        inputs = _inputs(model, inputs, length or 0)
        if length not in (None, len(inputs)):
            raise ValueError(f"steps is {steps}, but inputs has {len(inputs)} rows; give only one")
        return _dynamics.simulate(
            model, key, inputs, _start(model, x0), working_dtype(model.A, inputs)
        )

    @host_rule
    def filter(
        self,
        outputs: Any,
        inputs: Any = None,
        *,
        x0: Any = None,
        x0_cov: Any = None,
        resolution: Any = None,
        rtol: float | Array | None = None,
    ) -> Filtered:
        """Estimate the states of one record, and find its likelihood.

        Any of `Q`, `R` and the innovation covariance may be singular.

        Parameters
        ----------
        outputs, inputs
            `(T, p)` and `(T, m)`. NaN marks a missing output.
        x0, x0_cov
            The mean of the first state, and its covariance or one variance for all. An
            `x0` without `x0_cov` is known exactly. By default `self.x0` and `self.x0_std`.
        resolution
            The step to which the outputs were rounded, a scalar or `(p,)`. Exact
            relations need then hold only to that rounding.
        rtol
            The spread, relative to the terms that cancel, below which an output or a
            state is known exactly. By default 1.5e-11 in float64 and 5e-5 in float32.
        """
        model = _single(self)
        outputs, inputs = _record(model, outputs, inputs)
        dtype, start = working_dtype(model.A, outputs, inputs), _start(model, x0)
        if x0_cov is not None:
            factor = start_factor(x0_cov, len(start))
        else:
            factor = _diagonal(self.x0_std, x0 is None)
        steps = as_resolution(0 if resolution is None else resolution, outputs.shape[1])
        cutoff = max(cutoff_for(a) for a in (self.A, outputs, inputs) if a.size or a is self.A)
        return run_filter(
            model, outputs, inputs, start, factor, steps, _rtol(model, rtol), cutoff, dtype
        )

    @host_rule
    def predict(
        self,
        outputs: Any,
        inputs: Any = None,
        steps: int = 1,
        *,
        return_cov: bool = False,
        **filter_options: Any,
    ) -> Any:
        """Predict each `y[k]` from the outputs up to `y[k - steps]` and all the inputs.

        To forecast past the end of a record, append rows of NaN to `outputs`.

        Parameters
        ----------
        return_cov
            Also return the `(T, p, p)` covariances of the errors.
        **filter_options
            As for `filter`.

        Returns
        -------
        Array or tuple
            The `(T, p)` predictions, or those and their covariances.
        """
        steps, return_cov = as_count("steps", steps), as_flag("return_cov", return_cov)
        model = _single(self)
        outputs, inputs = _record(model, outputs, inputs)
        filtered = self.filter(outputs, inputs, **filter_options)
        covs = filtered.predicted_cov if return_cov else None
        mean, cov = _dynamics.look_ahead(model, inputs, filtered.predicted_states, covs, steps)
        return (mean, cov) if return_cov else mean

    @host_rule
    def to_innovations(
        self, *, rtol: float | Array | None = None, max_steps: int = 100_000
    ) -> Innovations:
        """The steady-state Kalman gain and innovation covariance.

        `from_innovations` turns them into a model of the same outputs. The filter's
        covariance is iterated for at most `max_steps`; `rtol` is as for `filter`.
        """
        model = _arrays(self)
        _need_outputs(model)
        return steady_state(model, _rtol(model, rtol), as_count("max_steps", max_steps))

    def to_control(self, dt: float | bool = True) -> Any:
        """A python-control system with sampling time `dt`, without noise or offsets."""
        with needs_extra("control"):
            import control
        if not isinstance(dt, numbers.Real) or not 0 < float(dt) < math.inf:
            raise ValueError(f"dt is {dt!r}, but must be a positive sampling time, or True")
        matrices = [np.asarray(a, float) for a in _single(self)[:4]]
        if any(a.shape == (1, 0) for a in matrices):
            raise ValueError(
                "python-control cannot hold one state or one output without inputs; build "
                "the model with a column of zeros for B, or with cov_factor's rows as B and D"
            )
        return control.ss(*matrices, dt if dt is True else float(dt))

    def __repr__(self) -> str:
        return describe(self, "A", "B", "C", "D", "cov_factor", "state_offset", "output_offset")


_FIELDS = (*Parameters._fields[:-1], "_memory")


# These are no methods, because equinox takes longer to bind one than most take to run.
def _store(model: StateSpace, parameters: Parameters) -> None:
    for name, value in zip(_FIELDS, parameters, strict=True):
        object.__setattr__(model, name, value)


def _arrays(model: StateSpace) -> Parameters:
    return Parameters(*(getattr(model, name) for name in _FIELDS))


def _single(model: StateSpace) -> Parameters:
    check_single(model, model.A.ndim - 2)
    return _arrays(model)


def _rtol(model: Parameters, rtol: Any) -> Data:
    given = as_rtol(recursion_cutoff(cutoff_for(model.A)) if rtol is None else rtol)
    assert given is not None
    return given


def _start(model: Parameters, x0: Any) -> Data:
    return model.x0 if x0 is None else as_vector("x0", x0, len(model.A))


def _need_outputs(model: Parameters) -> None:
    if not model.C.shape[-2]:
        raise ValueError(
            "this model has no outputs to filter; to treat measured states as such, "
            "pass them to fit_state_space as outputs too"
        )


def _inputs(model: Parameters, value: Any, length: int) -> Data:
    m = model.B.shape[1]
    if value is None:
        if m:
            raise ValueError(f"this model has {m} input(s); pass inputs of shape (T, {m})")
        return np.zeros((length, 0), np.float32)
    inputs = _series("inputs", value, m)
    check_complete("inputs", inputs, "only outputs may be missing, so fill the gap")
    return inputs


def _record(model: Parameters, outputs: Any, inputs: Any) -> tuple[Data, Data]:
    _need_outputs(model)
    outputs = _series("outputs", outputs, len(model.C))
    if isinstance(outputs, np.ndarray):
        check_complete("outputs", np.where(np.isnan(outputs), 0, outputs), "mark gaps with NaN")
    inputs = _inputs(model, inputs, len(outputs))
    check_length("inputs", inputs, [len(outputs)], "outputs", outputs)
    return outputs, inputs


def _series(name: str, value: Any, columns: int) -> Data:
    series = as_columns(name, value)
    if series.shape[1] != columns or not len(series):
        hint = "; time must run down the rows" if len(series) == columns else ""
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but this model needs (T, {columns}){hint}"
        )
    return series


@jax.jit
def _diagonal(std: Array, wanted: Array | bool) -> Array:
    return jnp.diag(jnp.where(wanted, std, 0))
