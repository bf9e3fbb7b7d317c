"""Find identities that hold on all but a few rows."""

from typing import Any, NamedTuple

import numpy as np

from .._regression.result import Fit
from ._auto import Decision, decide, misses
from ._equations import Equation, equations_of
from ._rounding import Rounding
from ._table import Table, as_plain, solve

# A search starts if some direction has less than this share of its variance in the bulk.
_HOLLOW = 0.4
# With fewer rows than this per regressor, errors bend the fit and hide from that test.
_ROWS_PER_REGRESSOR = 16
# Smaller misses of an inexact equation are the tail of its errors, not slips of the pen.
_GROSS = 2
# Setting rows aside must leave this many to spare, or it could make a relation.
_SPARE_ROWS = 8


class BrokenRelation(NamedTuple):
    """An identity that all but a few rows obey, which suggests typing errors.

    Attributes
    ----------
    equation
        The identity, such as `"a + b = 1"`.
    rows
        The rows that break it: labels of a pandas index, else positions from 0.
    """

    equation: str
    rows: list[Any]


def _few(rows: int) -> int:
    """How many rows may break an identity that is still worth the name."""
    return min(rows // 10, max(5, rows // 100))


def find_broken(
    table: Table, sample: np.ndarray, decision: Decision, rounding: Rounding
) -> list[tuple[Equation, np.ndarray]]:
    """Identities, and the positions of the rows that break each.

    They are sought in the sample, by setting aside its most unusual rows to see if the
    rank falls. Only an identity found there costs a pass over the table.
    """
    fit, most = decision.fit, _few(len(table.y))
    has_suspects = 0 < len(decision.broken) <= most
    rows = table.take(np.setdiff1d(sample, decision.broken) if has_suspects else sample)
    spare = len(rows.y) - int(fit.x_rank + fit.rank) - _SPARE_ROWS
    aside = min(2 * _few(len(sample)), spare)
    clean = None
    if aside > 0 and fit.rank and _is_hollow(rows, whitened := _whitened(rows, fit), aside):
        bulk = _without_unusual(rows, whitened, aside)
        stats = bulk.compress()
        if (trial := decide(bulk, stats, rounding).fit).rank < fit.rank:
            clean = trial, as_plain(stats)
    if clean is None and has_suspects:
        stats = rows.compress()
        clean = solve(stats, resolution=rounding.step, rtol=table.rtol), as_plain(stats)
    if clean is None:
        return []

    # A column that is nearly constant is a rare event, not an identity.
    found = equations_of(*clean, rounding.step)[1]
    equations = [e for e in found if np.count_nonzero(e.weights[1:]) > 1]
    if not equations:
        return []
    weights = np.array([equation.weights for equation in equations])
    constant, on_x, on_y = np.split(weights, [1, 1 + table.x.shape[1]], axis=1)
    errors = constant + on_x @ table.x.T + on_y @ table.y.T
    missed = misses(errors, on_y, table.y, rounding, clean[0])
    broken = []
    for equation, miss in zip(equations, missed, strict=True):
        at = np.flatnonzero(miss > 1)
        if 0 < len(at) <= most and (np.median(miss[at]) > _GROSS or not equation.misfit):
            broken.append((equation, at))
    return broken


def _whitened(rows: Table, fit: Fit) -> np.ndarray:
    return rows.residuals(fit, fit._whitener[:, : int(fit.rank)].T)


def _is_hollow(rows: Table, whitened: np.ndarray, aside: int) -> bool:
    if len(rows.y) < _ROWS_PER_REGRESSOR * (1 + rows.x.shape[1]):
        return True
    bulk = whitened[:, np.argpartition(np.square(whitened).sum(0), -aside)[:-aside]]
    return np.linalg.eigvalsh(bulk @ bulk.T)[0] < _HOLLOW * bulk.shape[1]


def _without_unusual(rows: Table, whitened: np.ndarray, aside: int) -> Table:
    """Drop, one by one, the row that holds the largest share of some direction of the noise."""
    kept = np.arange(len(rows.y))
    columns = np.c_[np.ones((len(kept), int(rows.intercept))), rows.x, whitened.T]
    for _ in range(aside):
        squares = np.square(np.linalg.qr(columns[kept])[0])
        design, noise = (part.sum(1) for part in np.split(squares, [-len(whitened)], axis=1))
        kept = np.delete(kept, np.argmax(noise / np.maximum(1 - design, 1e-9)))
    return rows.take(kept)
