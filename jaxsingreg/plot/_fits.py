"""The noise spectrum of a fit, and a descent towards it."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._descent.descend import Descent
from .._regression.result import Fit
from ..sysid import Identification
from ._common import INK, add_legend, axes_or_new, check_kind, literal

_MOST_DESCENTS = 200


def spectrum(fit: Fit | Identification, *, ax: Axes | None = None) -> Axes:
    """Draw each noise direction's size over its cutoff, on a logarithmic axis.

    A wide gap across the cutoff means that the rank is clear. Directions that are exactly
    zero, which the axis cannot hold, are triangles on its lower edge.

    Parameters
    ----------
    fit
        A `Fit`, such as an estimator's `fit_`, or an identified model. The members of a
        batch stand side by side, and the title counts those that are not finite.
    ax
        Where to draw; by default a new figure.
    """
    fit = fit.fit if isinstance(fit, Identification) else fit
    check_kind("fit", fit, Fit, "jaxsingreg.fit")
    responses = fit.spectrum.shape[-1]
    sizes = np.asarray(fit.spectrum, float).reshape(-1, responses)
    finite = ~np.isnan(sizes).any(1)
    if not finite.any():
        raise ValueError("this fit has no finite spectrum to draw; fit.check() says why")
    sizes, ranks = sizes[finite], np.ravel(fit.rank)[finite]
    ax = axes_or_new(ax)

    directions = np.arange(1, responses + 1)
    places = directions + np.linspace(-0.3, 0.3, len(sizes) + 2)[1:-1, None]
    kept, zero = directions <= ranks[:, None], sizes == 0
    edge = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    groups: tuple[Any, ...] = (
        ("kept", kept, {"marker": "o", "color": "C0"}),
        ("dropped", ~kept & ~zero, {"marker": "x", "color": "C1"}),
        ("exactly zero", ~kept & zero, {"marker": "v", "color": "C1", **edge}),
    )
    size = 7 if sizes.size <= 50 else 3
    for label, chosen, style in groups:
        if chosen.any():
            ax.plot(places[chosen], sizes[chosen], ls="", ms=size, label=label, **style)
    ax.axhline(1, color=mpl.rcParams[INK], ls="--", lw=1, label="cutoff")

    # A decade either side of the cutoff keeps it clear of the edge and of the zeros.
    ax.update_datalim([(1, 0.1), (1, 10)])
    ax.set(yscale="log", xlim=(0.5, responses + 0.5))
    ax.set(xlabel="noise direction", ylabel="size over cutoff")
    ax.margins(y=0.08)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    span = " to ".join(map(str, np.unique([ranks.min(), ranks.max()])))
    title = f"Noise of rank {span} in {responses} response{'s' * (responses > 1)}"
    if finite.size > 1:
        title += f"\n{finite.size:,} fits"
    ax.set_title(title if finite.all() else f"{title}, {(~finite).sum():,} not finite")
    add_legend(ax)
    return ax


def descent(
    result: Descent, fit: Fit | None = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the distance of the negative log-likelihood from the closed form, step by step.

    The axis is logarithmic, and a distance too small for the precision is drawn at the
    rounding of the likelihood. Triangles mark steps that lie below the closed form by more
    than rounding, as they can while a free support is being learned.

    Parameters
    ----------
    result
        A `Descent`. Of a batch, the first 200 members with finite data are drawn.
    fit
        The closed form on the same data: one `Fit`, or one per member. Without it, each
        descent is measured from its own last value.
    label
        The name of these descents in the legend. Each call takes the next colour.
    ax
        Where to draw; by default a new figure.
    """
    check_kind("result", result, Descent, "jaxsingreg.descend")
    history, goals = np.asarray(result.history.nll), np.asarray(result.nll)
    if fit is not None:
        check_kind("fit", fit, Fit, "jaxsingreg.fit")
        if np.shape(fit.nll) not in ((), goals.shape):
            raise ValueError(
                f"fit is a batch of shape {np.shape(fit.nll)}, but result has {goals.shape}"
            )
        differ = np.asarray(fit.rank) != np.asarray(result.rank)
        if (differ & np.isfinite(goals + np.asarray(fit.nll))).any():
            raise ValueError(
                "fit and result differ in rank, so their likelihoods cannot be compared; "
                "give fit and descend the same data and options"
            )
        goals = np.asarray(fit.nll)
    eps = max(np.finfo(history.dtype).eps, np.finfo(goals.dtype).eps)
    goals = np.broadcast_to(goals, history.shape[:-1]).ravel()
    gaps = history.reshape(-1, history.shape[-1]) - goals[:, None]
    drawn = np.flatnonzero(np.isfinite(gaps[:, 0]))[:_MOST_DESCENTS]
    if not len(drawn):
        raise ValueError("there is no finite descent to draw; the data hold NaN or an infinity")
    ax = axes_or_new(ax)

    label = "descent" if label is None else literal(label)
    label += f" ({len(drawn)} of {len(gaps):,})" if len(drawn) < len(gaps) else ""
    last_steps, scales = np.ravel(result.steps), np.maximum(np.abs(goals), 1)
    colour, dips = None, []
    for member in drawn:
        gap = gaps[member, : last_steps[member] + 1]
        distance = np.maximum(np.abs(gap), eps * scales[member])
        (line,) = ax.plot(distance, "-o", color=colour, lw=1, ms=3, markevery=[-1], label=label)
        colour = line.get_color()
        below = np.flatnonzero(gap < -(eps**0.5) * scales[member])
        dips.append(np.stack([below, distance[below]]))
    goal = "the last value" if fit is None else "the closed form"
    if (points := np.hstack(dips)).size:
        ax.plot(*points, "v", color=mpl.rcParams[INK], ms=2.5, label=f"below {goal}")
    ax.set(yscale="log", xlabel="step", ylabel=f"distance of nll from {goal}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(ax)
    return ax
