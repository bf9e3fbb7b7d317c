"""Find identities that hold on all but a few rows."""

from typing import Any, NamedTuple

import numpy as np

from .._regression.result import Fit
from ._auto import Decision, decide, few, misses
from ._equations import Equation, equations_of
from ._rounding import Rounding
from ._table import Table, as_plain

# A search starts if some direction has less than this share of its variance in the bulk.
_HOLLOW = 0.4
_ROUNDS = 5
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


def find_broken(
    table: Table, sample: np.ndarray, decision: Decision, rounding: Rounding
) -> list[tuple[Equation, np.ndarray]]:
    """Identities, and the positions of the rows that break each.

    They are sought in the sample, by setting aside its most unusual rows until the rank
    falls. Only an identity found there costs a pass over the table.
    """
    fit, rows = decision.fit, table.take(np.setdiff1d(sample, decision.broken, True))
    spare = len(rows.y) - int(fit.x_rank + fit.rank) - _SPARE_ROWS
    aside = min(2 * few(len(sample)), spare)
    found = None
    if aside > 0 and fit.rank and _is_hollow(rows, fit, aside):
        found = _concentrate(rows, fit, rounding, aside)
    if found is None and len(decision.broken):
        stats = rows.compress()
        found = stats.fit(resolution=decision.resolution, rtol=table.rtol), as_plain(stats)
    if found is None:
        return []

    # A column that is nearly constant is a rare event, not an identity.
    equations = [e for e in equations_of(*found)[1] if np.count_nonzero(e.weights[1:]) > 1]
    if not equations:
        return []
    weights = np.array([equation.weights for equation in equations])
    constant, on_x, on_y = np.split(weights, [1, 1 + table.x.shape[1]], axis=1)
    errors = constant + on_x @ table.x.T + on_y @ table.y.T
    missed = map(np.flatnonzero, misses(errors, on_y, table.y, rounding, found[0]))
    pairs = zip(equations, missed, strict=True)
    return [(equation, at) for equation, at in pairs if 0 < len(at) <= few(len(table.y))]


def _whitened(rows: Table, fit: Fit) -> np.ndarray:
    return rows.residuals(fit, fit._whitener[:, : int(fit.rank)].T)


def _bulk(whitened: np.ndarray, aside: int) -> np.ndarray:
    return np.sort(np.argpartition(np.square(whitened).sum(0), -aside)[:-aside])


def _is_hollow(rows: Table, fit: Fit, aside: int) -> bool:
    whitened = _whitened(rows, fit)
    bulk = whitened[:, _bulk(whitened, aside)]
    # Large errors bend the fit, so the bulk's residuals are small only once it is refitted.
    if len(rows.y) < 16 * fit.x_rank:
        return True
    return np.linalg.eigvalsh(bulk @ bulk.T)[0] < _HOLLOW * bulk.shape[1]


def _concentrate(
    rows: Table, fit: Fit, rounding: Rounding, aside: int
) -> tuple[Fit, dict[str, Any]] | None:
    """The fit and statistics of a bulk of the rows that has a lower rank, if one is found."""
    found, previous = None, None
    for _ in range(_ROUNDS):
        bulk = _bulk(_whitened(rows, fit), aside)
        if previous is not None and np.array_equal(bulk, previous):
            break
        kept, previous, rank = rows.take(bulk), bulk, fit.rank
        stats = kept.compress()
        fit = decide(kept, stats, rounding).fit
        if fit.rank < rank:
            return fit, as_plain(stats)
    return found
