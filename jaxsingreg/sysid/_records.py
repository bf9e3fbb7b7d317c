"""Check time series, and turn experiments into the rows of one regression."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.host import holds_jax, is_traced
from .._core.inputs import (
    Data,
    as_array,
    as_columns,
    as_count,
    check_finite,
    check_width,
    cutoff_for,
    working_dtype,
)
from .._core.rank import CUTOFF_IN_EPS, default_cutoff

_LOGGED_INPUT_RTOL = 1e-4
_MOST_GROWTH = 2000
_GAP_ADVICE = (
    "a fit needs complete samples, so cut the record at its gaps and pass the pieces as a "
    "list of experiments, or give weight 0 to every step whose equation holds the gap"
)


def as_order(name: str, value: Any) -> int:
    """A number of lags, which may be the array that `select_lags` returned."""
    if is_traced(value):
        raise TypeError(
            f"{name} sets the shapes, so it cannot be traced; choose it outside jax.jit"
        )
    is_scalar_array = getattr(value, "shape", None) == ()
    return as_count(name, value.item() if is_scalar_array else value, 0)


def check_complete(name: str, series: Data, advice: str, ignored: Any = None) -> None:
    try:
        check_finite(name, series, ignored)
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None


def check_length(
    name: str, series: Data, allowed: Sequence[int], other: str, against: Data
) -> None:
    if len(series) in allowed:
        return
    transposed = series.ndim == 2 and (
        series.shape[1] in allowed or len(against) < against.shape[1]
    )
    advice = (
        "time must run down the rows, and these data look transposed"
        if transposed
        else "trim them to the same stretch of time"
    )
    raise ValueError(
        f"{name} has length {len(series)}, but {other} of shape {against.shape} needs "
        f"{' or '.join(map(str, allowed))}; {advice}"
    )


class Regression(NamedTuple):
    """The stacked rows of all experiments.

    Attributes
    ----------
    inputs
        How many inputs there are.
    rtol, input_rtol
        The default cutoff of the fit, and the share of an input's spread that may be rounding.
    """

    x: Data
    y: Data
    weights: Data | None
    inputs: int
    rtol: float
    input_rtol: float


def _is_several(value: Any) -> bool:
    """Whether `value` lists experiments. Nested lists of equal length are one record."""
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], numbers.Number):
        return False
    if any(getattr(item, "ndim", 0) > 0 for item in value):
        return True
    if not all(isinstance(item, list | tuple) for item in value):
        return False
    return len(set(map(len, value))) > 1 or np.ndim(value[0]) > 1


def _experiments(
    name: str, value: Any, convert: Callable[[str, Any], Data] = as_columns
) -> dict[str, Data]:
    """Each experiment's series, under the name by which an error should call it."""
    items = (
        {f"{name}[{i}]": a for i, a in enumerate(value)} if _is_several(value) else {name: value}
    )
    series = {label: convert(label, item) for label, item in items.items()}
    if len({a.shape[1:] for a in series.values()}) > 1:
        shapes = ", ".join(str(a.shape) for a in series.values())
        raise ValueError(f"the experiments in {name} have shapes {shapes}, but need equal columns")
    return series


def _beside(
    name: str,
    value: Any,
    main: dict[str, Data],
    shortfalls: Sequence[int],
    convert: Callable[[str, Any], Data] = as_columns,
) -> dict[str, Data]:
    """Series that go with `main`, each shorter than its partner by one of `shortfalls`."""
    if value is None:
        return {f"{name}[{i}]": a[:, :0] for i, a in enumerate(main.values())}
    series = _experiments(name, value, convert)
    if len(series) != len(main):
        raise ValueError(
            f"{name} holds {len(series)} experiment(s), but {next(iter(main)).split('[')[0]} "
            f"holds {len(main)}; pass one array for each, or lists of equally many arrays"
        )
    for (label, own), (other, against) in zip(series.items(), main.items(), strict=True):
        check_length(label, own, [len(against) - short for short in shortfalls], other, against)
    return series


def _as_weights(name: str, value: Any) -> Data:
    weights = as_array(name, value)
    if weights.ndim != 1:
        raise ValueError(f"{name} has shape {weights.shape}, but must hold one number per step")
    return weights


def _join(parts: Sequence[Data], axis: int) -> Any:
    if len(parts) == 1:
        return parts[0]
    if holds_jax(parts):
        dtype = working_dtype(*parts)
        return jnp.concatenate([jnp.asarray(part, dtype) for part in parts], axis)
    return np.concatenate(parts, axis)


# A piece is a series, its name, and the range of its rows that the regression takes.
_Piece = tuple[str, Data, int, int]


def _sides(arrays: list[list[list[Data]]], ranges: tuple) -> list[Data]:
    """For each side of the regression: its pieces side by side, run below run."""

    def cut(series: Data, rows: tuple[int, int]) -> Data:
        return series[rows[0] : rows[1]]

    return [
        _join([_join(list(map(cut, *run)), 1) for run in zip(*side, strict=True)], 0)
        for side in zip(arrays, ranges, strict=True)
    ]


_compiled_sides = jax.jit(_sides, static_argnums=1)


def _stack(
    runs: Sequence[tuple[list[_Piece], list[_Piece]]], weights: list[Data] | None, inputs: int
) -> Regression:
    """Stack each experiment's regressors and responses, so that no row spans two."""
    for index, (x, y) in enumerate(runs):
        if weights is not None and is_traced(weights[index]):
            continue
        counted = True if weights is None else np.asarray(weights[index]) != 0
        needed = {name: (series, np.zeros(len(series), bool)) for name, series, _, _ in x + y}
        for name, _, first, last in x + y:
            needed[name][1][first:last] |= counted
        for name, (series, rows) in needed.items():
            check_complete(name, series, _GAP_ADVICE, ~rows)

    arrays = [[[a for _, a, _, _ in run[side]] for run in runs] for side in (0, 1)]
    ranges = tuple(
        tuple(tuple(piece[2:] for piece in run[side]) for run in runs) for side in (0, 1)
    )
    # One call, where each slice of a JAX array would be another.
    sides = (_compiled_sides if holds_jax(arrays) else _sides)(arrays, ranges)

    series = [a for x, y in runs for _, a, _, _ in x + y if a.size]
    rtol = max(map(cutoff_for, series))
    # A computed sin(ωk) errs by up to k eps, which must not pass for excitation. In float64
    # the fit can afford to allow for that; in float32 only the report on excitation can.
    growth = max(map(len, series)) / CUTOFF_IN_EPS
    input_rtol = max(_LOGGED_INPUT_RTOL, rtol * min(growth, _MOST_GROWTH))
    if inputs:
        rtol = max(rtol, 4 * growth * default_cutoff(np.float64))
    joined = _join(weights, 0) if weights else None
    return Regression(sides[0], sides[1], joined, inputs, rtol, input_rtol)


def _check_main(name: str, series: Data, least: int, need: str) -> None:
    if len(series) < least or series.shape[1] == 0:
        hint = "; time must run down the rows" if len(series) < series.shape[1] else ""
        raise ValueError(f"{name} has shape {series.shape}, but {need}{hint}")


def measured_rows(states: Any, inputs: Any, outputs: Any, weights: Any) -> Regression:
    """`(x[k+1], y[k])` on `(x[k], u[k])`."""
    xs = _experiments("states", states)
    for name, x in xs.items():
        _check_main(name, x, 2, "needs at least two rows and one column")
    us, ys = _beside("inputs", inputs, xs, (1, 0)), _beside("outputs", outputs, xs, (1, 0))
    runs = []
    for x, u, y in zip(xs.items(), us.items(), ys.items(), strict=True):
        steps = len(x[1]) - 1
        runs.append(([(*x, 0, steps), (*u, 0, steps)], [(*x, 1, steps + 1), (*y, 0, steps)]))
    if weights is not None:
        given = _beside("weights", weights, xs, (1, 0), _as_weights).values()
        weights = [w[: len(x) - 1] for w, x in zip(given, xs.values(), strict=True)]
    return _stack(runs, weights, next(iter(us.values())).shape[1])


def lagged_rows(
    outputs: Any, inputs: Any, weights: Any, option: str, lags: int, direct: bool, constant: bool
) -> Regression:
    """`y[k]` on `(y[k-1], u[k-1], y[k-2], …)` and, if `direct`, `u[k]`.

    `option` is the name of the argument that gave `lags`.
    """
    ys = _experiments("outputs", outputs)
    us = _beside("inputs", inputs, ys, (0,))
    for name, y in ys.items():
        need = f"{option}={lags} needs a column of over {lags} rows; lower {option} or record more"
        _check_main(name, y, lags + 1, need)
    p, m = (next(iter(series.values())).shape[1] for series in (ys, us))
    samples, fixed = sum(map(len, ys.values())), direct * m + constant
    rows, unknowns = samples - lags * len(ys), lags * (p + m) + fixed
    if rows <= unknowns:
        most = (samples - fixed - 1) // (p + m + len(ys))
        advice = f"use {option}={most} or fewer, or record more" if most > 0 else "record more"
        raise ValueError(
            f"{option}={lags} is too many for {samples} samples in {len(ys)} experiment(s): it "
            f"leaves {rows} equations for {unknowns} coefficients per output; {advice}"
        )
    check_width("the lagged outputs and inputs", unknowns + p, f"; lower {option}")

    runs = []
    for y, u in zip(ys.items(), us.items(), strict=True):
        end = len(y[1])
        past = [(*series, lags - k, end - k) for k in range(1, lags + 1) for series in (y, u)]
        present = (*u, lags, end) if direct else ("", y[1][:, :0], lags, end)
        runs.append(([*past, present], [(*y, lags, end)]))
    if weights is not None:
        given = _beside("weights", weights, ys, (0, lags), _as_weights).values()
        weights = [w[lags - len(y) :] for w, y in zip(given, ys.values(), strict=True)]
    return _stack(runs, weights, m)
