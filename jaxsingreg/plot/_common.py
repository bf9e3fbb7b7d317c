"""What the plots share: axes, legends, and text that is shown as it was given."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

# Reference marks take the colour of the text, so that they show in dark styles too.
INK = "text.color"


def check_kind(name: str, value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, from {source}, not {type(value).__name__}"
        )


def axes_or_new(ax: Any) -> Axes:
    """Call this after the other checks, so that an error leaves no empty figure behind."""
    if ax is None:
        # Whoever brings their own axes, as in a server, needs none of pyplot's global state.
        import matplotlib.pyplot as plt

        return plt.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes or None, not {type(ax).__name__}")
    return ax


def literal(text: Any) -> str:
    """Matplotlib reads maths between dollars, and omits `_labels` from a legend."""
    text = str(text)
    text = text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text
    return f" {text}" if text.startswith("_") else text


def as_names(names: Iterable[Any] | None, default: Sequence[Any]) -> list[str]:
    """As many names as `default` has."""
    given = default if names is None else [names] if isinstance(names, str) else list(names)
    if len(given) != len(default):
        raise ValueError(f"names has {len(given)} entries, but {len(default)} are needed")
    return [str(name) for name in given]


def position(name: str, value: Any, names: list[str]) -> int:
    """The place of a column, given by name or by index."""
    if isinstance(value, str) and value in names:
        return names.index(value)
    if isinstance(value, int | np.integer) and -len(names) <= value < len(names):
        return int(value) % len(names)
    raise ValueError(f"{name} has {value!r}, which is no index or name among {names}")


def add_legend(ax: Axes, loc: Any = "best", ncols: int = 1) -> None:
    """One entry per label, however many calls have drawn on `ax`."""
    handles, labels = ax.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    if entries:
        # Given outright, "best" does not warn when there are many points to avoid.
        ax.legend(entries.values(), entries.keys(), loc=loc, ncols=ncols)
