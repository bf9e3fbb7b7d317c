"""The set of relations that the Frisch scheme allows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._core.results import check_single
from ..eiv import Frisch
from ._common import add_legend, as_names, axes_or_new, check_kind, literal, position


def simplex(
    result: Frisch,
    *,
    response: int | str = -1,
    columns: Iterable[int | str] | None = None,
    names: Iterable[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw every set of coefficients that uncorrelated noise allows.

    The corners are the elementary regressions, each with all the noise in one variable.
    Two variables give an interval, three a triangle, and more the shadow of the simplex
    on two coefficients.

    Parameters
    ----------
    result
        One `Frisch` whose sign test passed.
    response
        The variable for which the relation is solved, by index or name.
    columns
        The one or two variables whose coefficients are the axes; by default the first two
        beside the response.
    names
        The names of all the variables; by default `x0`, `x1`, ….
    ax
        Where to draw; by default a new figure.
    """
    check_kind("result", result, Frisch, "jaxsingreg.eiv.frisch")
    check_single(result, np.ndim(result.status))
    if not result.check().sign_positive:
        raise ValueError(
            "the sign test failed, so the solutions form no simplex: these data allow "
            f"{result.corank_lower} relations or more"
        )
    labels = as_names(names, [f"x{i}" for i in range(len(result.simplex))])
    response = position("response", response, labels)
    if columns is None:
        columns = [i for i in range(len(labels)) if i != response][:2]
    elif isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    chosen = [position("columns", column, labels) for column in columns]
    if len(chosen) not in (1, 2) or len({*chosen, response}) <= len(chosen):
        raise ValueError(
            f"columns must be one or two variables other than the response, {labels[response]}"
        )
    ax = axes_or_new(ax)

    relations = np.asarray(result.simplex, float)
    corners = np.zeros((len(relations), 2))
    corners[:, : len(chosen)] = -relations[:, chosen] / relations[:, [response]]
    ax.fill(*_outline(corners).T, fc=("C0", 0.25), ec="C0", lw=2, label="Frisch solutions")
    ax.plot(*corners.T, "o", color="C0", label="all noise in this variable")
    middle = (corners.min(0) + corners.max(0)) / 2
    for corner, label in zip(corners, labels, strict=True):
        right, up = corner >= middle
        ax.annotate(
            literal(label),
            (corner[0], corner[1]),
            (4 if right else -4, 4 if up else -4),
            textcoords="offset points",
            ha="left" if right else "right",
            va="bottom" if up else "top",
        )
    for axis, column in zip((ax.xaxis, ax.yaxis), chosen, strict=False):
        axis.set_label_text(literal(f"coefficient of {labels[column]}"))
    if len(chosen) == 1:
        ax.set_yticks([])
    ax.set_title(literal(f"The relation solved for {labels[response]}"))
    ax.margins(0.2)
    add_legend(ax)
    return ax


def _outline(points: np.ndarray) -> np.ndarray:
    """The convex hull by Andrew's monotone chain, which unlike Qhull takes points on a line."""
    ordered, outline = np.sort(points @ [1, 1j]), []
    for sweep in (ordered, ordered[::-1]):
        chain = []
        for point in sweep:
            while (
                len(chain) > 1 and ((chain[-1] - chain[-2]).conj() * (point - chain[-1])).imag <= 0
            ):
                chain.pop()
            chain.append(point)
        outline += chain[:-1]
    return np.column_stack([np.real(outline), np.imag(outline)])
