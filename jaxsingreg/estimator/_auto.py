"""Decide whether rounding explains the weak directions of the noise."""

import math
from typing import NamedTuple

import numpy as np

from .._regression.result import Fit
from .._regression.stats import SufficientStats
from ._equations import eliminate
from ._rounding import Rounding
from ._table import SAMPLE_ROWS, Table, sample_of, solve

# The weakest direction kept must stand this far above what rounding leaves.
GAP = 3
# With fewer rows to spare, some direction is small by chance.
_SPARE_ROWS = 5
# Of this many rows one may miss a relation by more than rounding.
_ROWS_PER_MISS = 200
# Rows far larger than the rest hold more floating-point error than the floor, a mean.
_FLOORS_PER_ROW = 8
# Estimated weights this near whole numbers are taken for them.
_WHOLE = 0.1
_STANDARD_ERRORS = 4


class Decision(NamedTuple):
    """A fit and the steps that gave it.

    Attributes
    ----------
    by_rounding
        How many directions the steps removed.
    broken
        The rows that miss a relation, used or not, by more than rounding.
    doubt
        Why steps that would have lowered the rank were not used, or "".
    """

    fit: Fit
    resolution: np.ndarray | None
    by_rounding: int = 0
    broken: np.ndarray = np.zeros(0, int)
    doubt: str = ""


def decide(table: Table, stats: SufficientStats, rounding: Rounding) -> Decision:
    """Use the steps if they change no rank, or if the relations they reveal are clear.

    Failing that, take whole numbers as exact, since they may be counts; then all decimals.
    """
    first = decision = _judge(table, stats, rounding)
    for trusted in (rounding.step < 1, False):
        fewer = rounding.only(trusted)
        if decision.doubt and (fewer.step != decision.resolution).any():
            decision = _judge(table, stats, fewer)
    if decision.fit.rank > first.fit.rank:
        doubt = f"rounding could leave {first.fit.rank}, but {first.doubt}"
        return decision._replace(doubt=doubt, broken=first.broken)
    return decision


def _judge(table: Table, stats: SufficientStats, rounding: Rounding) -> Decision:
    # Steps of 0 take the place of None, which would need a compilation of its own.
    fit = solve(stats, resolution=rounding.step, rtol=table.rtol)
    rank, rows = int(fit.rank), len(table.y)
    # What floating point explains is gone before the steps apply, and has size 0.
    decision = Decision(fit, rounding.step, int(np.count_nonzero(fit.spectrum[rank:])))
    if not decision.by_rounding or (rounding.step == rounding.binary).all():
        return decision
    if rank and (weakest := fit.spectrum[rank - 1]) < GAP:
        return decision._replace(doubt=f"the next direction is only {weakest:.2g} times the cutoff")
    if rows - fit.x_rank - rank < _SPARE_ROWS:
        return decision._replace(doubt="there are too few rows to tell")

    relations = np.asarray(fit.relations[: len(fit.cov) - rank])
    relations = eliminate(relations, np.maximum(rounding.step, fit._floor))[0]
    if any(_differ_as_counts(table, fit, row, rounding.step) for row in relations):
        return decision._replace(doubt="the whole numbers differ as counts do, not as rounded ones")
    missed = misses(table.residuals(fit, relations), relations, table.y, rounding, fit)
    broken = np.flatnonzero((missed > 1).any(0))
    is_exception = len(broken) <= rows // _ROWS_PER_MISS
    doubt = "" if is_exception else f"it does not explain {len(broken):,} of the rows"
    return decision._replace(broken=broken, doubt=doubt)


def _differ_as_counts(table: Table, fit: Fit, relation: np.ndarray, step: np.ndarray) -> bool:
    """Whether a plain sum of whole numbers misses its total in a way that rounding would not.

    Rounding keeps two equal numbers equal, and misses a longer sum as often high as low.
    """
    weights = np.rint(relation)
    used = weights != 0
    if (np.abs(relation - weights) > _WHOLE).any() or not (step[used] == 1).all():
        return False
    rows = sample_of(len(table.y))
    total = table.y[rows] @ weights - table.x[rows] @ np.rint(weights @ fit.coef)
    if not 0 < np.ptp(total) <= used.sum() or (total != np.rint(total)).any():
        return False
    bias = abs(total.mean() - np.rint(total.mean()))
    return used.sum() == 2 or bias > _STANDARD_ERRORS * total.std() / math.sqrt(len(total))


def misses(
    errors: np.ndarray, relations: np.ndarray, y: np.ndarray, rounding: Rounding, fit: Fit
) -> np.ndarray:
    """The `(relations, rows)` errors over the most that rounding can make.

    That is half a step in every response, and some more because the relations are estimates.
    """
    estimated = int(fit.x_rank + fit.rank) / min(len(y), SAMPLE_ROWS)
    steps, weight = 0.5 + math.sqrt(estimated), np.abs(relations)
    slack = (weight @ (steps * rounding.absolute + _FLOORS_PER_ROW * fit._floor))[:, None]
    if rounding.relative.any():
        slack = slack + (steps * weight * rounding.relative) @ np.abs(y.T)
    return np.abs(errors) / slack
