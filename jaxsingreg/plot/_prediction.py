"""Predictions against the record that they predict."""

import numbers
import statistics
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from .._core.inputs import as_array, as_columns
from .._distributions.normal import SingularNormal
from ._common import INK, add_legend, as_names, axes_or_new, literal, position


def prediction(
    predicted: Any,
    record: Any,
    *,
    time: Any = None,
    columns: int | str | Iterable[int | str] | None = None,
    names: Iterable[Any] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw predictions as lines, with a band if their covariance is known, and the record as dots.

    Parameters
    ----------
    predicted
        `(T, p)` means; the pair from `StateSpace.predict(..., return_cov=True)`; or a
        `SingularNormal` with `T` means.
    record
        What was measured, `(T, p)`. NaN leaves a gap.
    time
        The `(T,)` numbers or dates along the horizontal axis, in any order; by default the
        row numbers.
    columns
        The outputs to draw, by index or name; by default all. Each has a colour.
    names
        The names of all `p` outputs; by default the record's own, else `y0`, `y1`, ….
    level
        The probability of the normal band at each time. It leaves out the error of the
        model's parameters.
    ax
        Where to draw; by default a new figure.
    """
    measured = np.asarray(as_columns("record", record), float)
    mean, spread = _moments(predicted, measured.shape)
    length, outputs = measured.shape
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level is {level!r}, but must lie between 0 and 1, such as 0.95")
    labels = as_names(names, _own_names(record, outputs))
    if not isinstance(columns, Iterable) or isinstance(columns, str):
        columns = range(outputs) if columns is None else [columns]
    chosen = [position("columns", column, labels) for column in columns]
    if not chosen:
        raise ValueError("columns is empty, so there is nothing to draw")
    times = np.arange(length) if time is None else np.asarray(time)
    if times.shape != (length,):
        raise ValueError(f"time has shape {times.shape}, but the record needs ({length},)")
    if times.dtype.kind in "US" or any(isinstance(t, str) for t in times[:1]):
        raise TypeError("time holds text; convert it to numbers or dates")
    ax = axes_or_new(ax)

    order = np.argsort(times, kind="stable")
    times, several = times[order], len(chosen) > 1
    width = statistics.NormalDist().inv_cdf((1 + level) / 2)
    colour = ink = mpl.rcParams[INK]
    for column in chosen:
        middle, name = mean[order, column], literal(labels[column])
        (line,) = ax.plot(times, middle, label=name if several else "prediction")
        colour = line.get_color()
        ax.plot(times, measured[order, column], ".", ms=4, color=colour if several else ink)
        if spread is not None:
            half = width * spread[order, column]
            ax.fill_between(times, middle - half, middle + half, fc=colour, alpha=0.25)
        if not several:
            ax.set_ylabel(name)

    # One legend entry stands for the dots of all the outputs, and one for their bands.
    ax.plot([], [], ".", ms=4, color=ink, label="record")
    if spread is not None:
        shade = ink if several else colour
        ax.fill_between([], [], fc=shade, alpha=0.25, label=f"{100 * level:g}% band")
    if isinstance(locator := ax.xaxis.get_major_locator(), AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    ax.margins(y=0.25)
    ax.set_xlabel("sample" if time is None else literal(getattr(time, "name", None) or "time"))
    add_legend(ax, ncols=3)
    return ax


def _own_names(record: Any, outputs: int) -> list[Any]:
    if hasattr(record, "columns"):
        return list(record.columns)
    name = getattr(record, "name", None)
    return [name] if name else [f"y{i}" for i in range(outputs)]


def _moments(predicted: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    """The means, and their standard deviations if these are known."""
    cov = None
    if isinstance(predicted, SingularNormal):
        predicted, cov = predicted.mean, predicted.cov
    elif isinstance(predicted, tuple) and len(predicted) == 2:
        predicted, cov = predicted
    elif isinstance(predicted, eqx.Module):
        raise TypeError(
            f"predicted is a {type(predicted).__name__}; pass what its model's predict returns"
        )
    mean = np.asarray(as_columns("predicted", predicted), float)
    if mean.shape != shape:
        raise ValueError(f"predicted has shape {mean.shape}, but the record has {shape}")
    if cov is None:
        return mean, None
    cov, each = np.asarray(as_array("the covariance", cov), float), (*shape, shape[1])
    if cov.shape not in (each, each[1:]):
        raise ValueError(f"the covariance has shape {cov.shape}, but must be {each} or {each[1:]}")
    variances = np.diagonal(cov, axis1=-2, axis2=-1)
    if (variances < 0).any():
        raise ValueError("the covariance has a negative variance")
    return mean, np.broadcast_to(np.sqrt(variances), shape)
