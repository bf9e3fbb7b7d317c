"""Decide whether rounding explains the weak directions of the noise."""

from typing import NamedTuple

import numpy as np

from .._regression.result import Fit
from .._regression.stats import SufficientStats
from ._equations import eliminate
from ._rounding import Rounding
from ._table import Table

# The weakest direction kept must stand this far above what rounding leaves.
GAP = 3
# With fewer rows to spare, some direction is small by chance.
_SPARE_ROWS = 5
# Rows far larger than the rest hold more floating-point error than the floor, a mean.
_FLOORS_PER_ROW = 8


class Decision(NamedTuple):
    """A fit and the steps that gave it.

    Attributes
    ----------
    by_rounding
        How many directions the steps removed.
    broken
        The few rows that miss one of those relations by more than rounding.
    doubt
        Why steps that would have lowered the rank were not used, or "".
    """

    fit: Fit
    resolution: np.ndarray | None
    by_rounding: int = 0
    broken: np.ndarray = np.zeros(0, int)
    doubt: str = ""


def few(rows: int) -> int:
    """How many rows may break a relation that is still worth the name."""
    return min(rows // 10, max(5, rows // 100))


def decide(table: Table, stats: SufficientStats, rounding: Rounding) -> Decision:
    """Use the steps if they change no rank, or if the relations they reveal are clear."""
    # Steps of 0 take the place of None, which would need a compilation of its own.
    fit = stats.fit(resolution=rounding.step, rtol=table.rtol)
    rank = int(fit.rank)
    if (rounding.step == rounding.binary).all() or not fit.spectrum[rank:].any():
        return Decision(fit, rounding.step)

    spare = len(table.y) - int(fit.x_rank) - rank
    if rank and fit.spectrum[rank - 1] < GAP:
        doubt = f"the next direction is only {fit.spectrum[rank - 1]:.2g} times the cutoff"
    elif spare < _SPARE_ROWS:
        doubt = "there are too few rows to tell"
    else:
        relations = np.asarray(fit.relations[: len(fit.cov) - rank])
        relations = eliminate(relations, np.maximum(rounding.step, fit._floor))[0]
        missed = misses(table.residuals(fit, relations), relations, table.y, rounding, fit)
        broken = np.flatnonzero(missed.any(0))
        if len(broken) <= few(len(table.y)):
            return Decision(fit, rounding.step, np.count_nonzero(fit.spectrum[rank:]), broken)
        doubt = f"{len(broken):,} rows miss the relations by more than rounding"

    exact = stats.fit(resolution=rounding.binary, rtol=table.rtol)
    if exact.rank == rank:
        return Decision(exact, rounding.binary)
    return Decision(exact, rounding.binary, doubt=f"rounding could leave {rank}, but {doubt}")


def misses(
    errors: np.ndarray, relations: np.ndarray, y: np.ndarray, rounding: Rounding, fit: Fit
) -> np.ndarray:
    """Which of the `(relations, rows)` errors exceed one step in every response."""
    weight, errors = np.abs(relations), np.abs(errors)
    slack = (weight @ (rounding.absolute + _FLOORS_PER_ROW * fit._floor))[:, None]
    if rounding.relative.any():
        slack = slack + (weight * rounding.relative) @ np.abs(y.T)
    return errors > slack
