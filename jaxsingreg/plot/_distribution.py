"""The results of a Monte Carlo study against the truth."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from .._core.inputs import as_array
from .._studies.summary import Summary
from ._common import INK, add_legend, as_names, axes_or_new, literal

_MOST_ROWS, _MOST_BINS = 40, 60
# One wild replicate would otherwise squeeze all the others into a single bin.
_TAIL = 0.001
_HEIGHT = 0.8


def distribution(
    study: Any, truth: Any = None, *, names: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the distribution of each entry of a Monte Carlo result, with its mean and truth.

    Each entry has a row, and all share one axis. Replicates become a histogram, scaled to
    the height of the row; a `Summary` becomes a bar of one standard deviation each way.
    Histograms of non-integers leave out 0.1% of each tail. A row's label counts the values
    that are not finite.

    Parameters
    ----------
    study
        What `monte_carlo` returns, or a part of it: an array with replicates along its
        first axis, a pytree of such arrays, or a `Summary`. At most 40 entries.
    truth
        Shaped like one replicate, or one number for every entry. `None` in place of a
        leaf means that it is unknown.
    names
        One per entry, in the order of `jax.tree.leaves` and then of `ravel`. By default
        their keys and indices.
    ax
        Where to draw; by default a new figure.
    """
    reduced = isinstance(study, Summary)
    found, structure = jax.tree.flatten_with_path(study.mean if reduced else study)
    leaves = [np.asarray(as_array("study", leaf), float) for _, leaf in found]
    if not reduced and (len({a.shape[:1] for a in leaves}) != 1 or not leaves[0].ndim):
        raise ValueError(
            "study must hold arrays with the same number of replicates along the first axis, "
            f"as monte_carlo returns, but its shapes are {[a.shape for a in leaves][:6]}"
        )
    shapes = [leaf.shape[0 if reduced else 1 :] for leaf in leaves]
    rows = sum(map(math.prod, shapes))
    if not 0 < rows <= _MOST_ROWS:
        raise ValueError(
            f"study has {rows} entries, but 1 to {_MOST_ROWS} can be drawn; pick a part, "
            "such as draws[:, 0]"
        )
    labels = as_names(names, _entry_names([path for path, _ in found], shapes))
    truths = _truths(truth, structure, shapes)
    ax = axes_or_new(ax)

    levels = np.arange(rows)[::-1]
    if reduced:
        means, spreads, missing = (
            np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(field)])
            for field in (study.mean, study.std, study.nonfinite)
        )
        ends = means - spreads, means + spreads
        ax.hlines(levels, *ends, color="C0", lw=4, alpha=0.6, label="± 1 std")
    else:
        entries = [a[:, *index] for a in leaves for index in np.ndindex(a.shape[1:])]
        finite = [values[np.isfinite(values)] for values in entries]
        means = [values.mean() if len(values) else np.nan for values in finite]
        missing = [len(leaves[0]) - len(values) for values in finite]
        for level, values in zip(levels, finite, strict=True):
            if len(values):
                counts, edges = _histogram(values)
                tops = level + _HEIGHT * counts / counts.max()
                ax.stairs(tops, edges, baseline=level, fill=True, fc=("C0", 0.5), ec="C0", lw=1.2)
    ax.plot(means, levels, "o", color="C1", ms=5, label="mean", zorder=3)
    low, high = (-0.3, 0.3) if reduced else (-0.05, _HEIGHT + 0.05)
    if (known := np.isfinite(truths)).any():
        ends = levels[known] + low, levels[known] + high
        ax.vlines(truths[known], *ends, mpl.rcParams[INK], "dashed", lw=1, label="truth")

    notes = [f"\n({count:,} not finite)" if count else "" for count in missing]
    ax.set_yticks(levels, [literal(a + b) for a, b in zip(labels, notes, strict=True)])
    # The room above the first row is for the legend.
    ax.set(xlabel="value", ylim=(low - 0.05 * rows, rows - 1 + high + 0.2 * rows))
    add_legend(ax, loc="upper right", ncols=3)
    return ax


def _entry_names(paths: list[Any], shapes: list[tuple[int, ...]]) -> list[str]:
    return [
        jax.tree_util.keystr(path, simple=True, separator=".") + (str(list(index)) if index else "")
        for path, shape in zip(paths, shapes, strict=True)
        for index in np.ndindex(shape)
    ]


def _truths(truth: Any, structure: Any, shapes: list[tuple[int, ...]]) -> np.ndarray:
    """One value per entry, and NaN where there is none."""
    if truth is None or isinstance(truth, numbers.Number) or getattr(truth, "ndim", 1) == 0:
        parts = [truth] * len(shapes)
    else:
        try:
            parts = structure.flatten_up_to(truth)
        except ValueError:
            raise ValueError(
                f"truth must be one number, or have the study's structure, {structure}"
            ) from None
    values = []
    for part, shape in zip(parts, shapes, strict=True):
        value = np.asarray(as_array("truth", np.nan if part is None else part), float)
        if value.shape not in ((), shape):
            raise ValueError(f"truth has shape {value.shape}, but one replicate has {shape}")
        values.append(np.broadcast_to(value, shape).ravel())
    return np.concatenate(values)


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts and edges. Few integers get a bar each, and a constant one bin of no width."""
    low, high = values.min(), values.max()
    if 0 < high - low < _MOST_BINS and (values == values.round()).all():
        return np.histogram(values, np.add.outer(np.arange(low, high + 1), [-0.25, 0.25]).ravel())
    tail = int(_TAIL * len(values))
    low, high = np.sort(values)[[tail, -1 - tail]]
    edges = np.linspace(low, high, min(math.isqrt(len(values)), _MOST_BINS) + 1)
    if (np.diff(edges) <= 0).any():
        edges = np.array([low, high])
    return np.histogram(values, edges)
