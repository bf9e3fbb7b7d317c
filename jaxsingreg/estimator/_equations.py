"""Turn bases of null spaces into short equations with round coefficients.

An equation is a vector `a` with `[1 x y] @ a = 0` on every row. Its misfit, the root mean
square of the left side, is `|root @ a|`, so any change to it can be tried without the rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.rank import default_cutoff
from .._regression.result import Fit
from ._table import root_of

# A simpler equation may have this much more variance than the best, and more in few rows.
_LENIENCE, _LENIENCE_TIMES_ROWS = 1.5, 20
# In few rows the best misfit may by luck be several times less than what rounding leaves.
_LUCK_TIMES_ROWS = 30
_CANCELLED = 1e-9
_MOST_DIGITS, _SHOWN_DIGITS = 10, 6


class Equation(NamedTuple):
    """Weights on `[1 x y]`.

    Attributes
    ----------
    misfit
        Zero if floating point explains it.
    spread
        That of the largest term, against which the misfit is small or not.
    """

    weights: np.ndarray
    misfit: float
    spread: float
    regressors: int

    def text(self, names: Sequence[str]) -> str:
        """The equation with positive terms on both sides, responses first."""
        constant, weights = self.weights[0], self.weights[1:]

        def claim_to_the_left(side: list[int]) -> tuple[bool, bool, int, int, int]:
            last, unweighted = max(side, default=-1), int((abs(weights[side]) == 1).sum())
            return bool(side), last >= self.regressors, -len(side), unweighted, last

        sides = [np.flatnonzero(sign * weights > 0).tolist() for sign in (1, -1)]
        if claim_to_the_left(sides[1]) > claim_to_the_left(sides[0]):
            sides, constant = sides[::-1], -constant
        sides = [sorted(side, key=lambda i: i < self.regressors) for side in sides]
        left, right = (" + ".join(_term(abs(weights[i]), names[i]) for i in s) for s in sides)
        if not right:
            right = _number(0.0 - constant, self.spread)
        elif constant:
            right += f" {'-' if constant > 0 else '+'} {_number(abs(constant), self.spread)}"
        return f"{left} = {right}"


def _number(value: float, beside: float = math.inf) -> str:
    """A short value in full; otherwise to six digits of itself, or of `beside` if smaller."""
    if math.isclose(_rounded(value, _MOST_DIGITS), value, rel_tol=1e-14):
        return f"{value:.{_MOST_DIGITS}g}"
    more = max(round(math.log10(abs(value)) - math.log10(beside)), 0) if beside < abs(value) else 0
    return f"{value:.{min(_SHOWN_DIGITS + more, 15)}g}"


def _term(weight: float, name: str) -> str:
    return name if _number(weight) == "1" else f"{_number(weight)} {name}"


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def eliminate(basis: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The reduced echelon form of some rows, and its pivots, chosen on the columns' scale."""
    rows, pivots = np.array(basis), []
    for i in range(len(rows)):
        pivot = int(np.argmax(np.abs(rows[i]) * scale))
        row = rows[i] / rows[i, pivot]
        rows -= np.outer(rows[:, pivot], row)
        rows[i] = row
        pivots.append(pivot)
    return rows, pivots


def equations_of(
    fit: Fit, plain: dict[str, Any], steps: np.ndarray
) -> tuple[list[Equation], list[Equation]]:
    """The relations among the regressors, and those that involve a response."""
    root, (p, n) = root_of(plain), fit.coef.shape
    size = np.hypot.reduce(root, axis=0)
    floor = size * np.r_[default_cutoff(np.float64), plain["cutoffs"]]
    scale = np.maximum(np.maximum(np.hypot.reduce(root[1:], axis=0), floor), 1e-280)
    data = _Data(
        root, np.where(size > 0, size, 1), floor, np.pad(steps, (1 + n, 0)), int(plain["rows_used"])
    )

    dependent = n + plain["intercept"] - int(fit.x_rank)
    x_pivots = eliminate(np.asarray(fit.coef_null_space[:dependent]), scale[1 : 1 + n])[1]
    y_pivots = eliminate(np.asarray(fit.relations[: p - int(fit.rank)]), scale[1 + n :])[1]
    subjects = [*(1 + i for i in sorted(x_pivots)), *(1 + n + j for j in sorted(y_pivots))]
    free = [i for i in range(1 - plain["intercept"], 1 + n + p) if i not in subjects]

    def simplest(subject: int, terms: list[int]) -> np.ndarray:
        if subject <= n:
            return data.simplest(subject, [i for i in terms if i <= n], 1)
        return data.simplest(subject, terms, 1 + n)

    # Any `rows + 1` columns obey some equation, which therefore says nothing.
    if fit.x_rank >= data.rows:
        return [], []
    rows = [simplest(subject, free) for subject in subjects]
    for i in _cancel_terms(rows, dependent):
        first = 1 if i < dependent else 1 + n
        subject = first + int(np.argmax((np.abs(rows[i]) * scale)[first:]))
        rows[i] = simplest(subject, [j for j in np.flatnonzero(rows[i]).tolist() if j != subject])

    def telling(rows: list[np.ndarray]) -> list[Equation]:
        rows = [row for row in rows if np.count_nonzero(row) <= data.rows]
        misfits = [data.misfit(row) * (data.misfit(row) > data.noise(row)) for row in rows]
        spreads = [(np.abs(row) * scale).max() for row in rows]
        return [Equation(*fields, n) for fields in zip(rows, misfits, spreads, strict=True)]

    return telling(rows[:dependent]), telling(rows[dependent:])


def _cancel_terms(rows: list[np.ndarray], collinear: int) -> set[int]:
    """Add multiples of rows to others for as long as that simplifies them. Say which did."""
    changed, shortened = set(), True
    while shortened:
        shortened = False
        for i, j in itertools.permutations(range(len(rows)), 2):
            if not i < collinear <= j and (row := _simpler_sum(rows[i], rows[j])) is not None:
                rows[i], shortened = row, True
                changed.add(i)
    return changed


def _simpler_sum(row: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """`row` plus a multiple of `other`, if that has fewer terms, or as many but more alike."""
    shared = (row != 0) & (other != 0)
    ratios = np.sort(row[shared] / other[shared])
    # The terms that cancel must be at least as many as those that come in.
    needed = max(np.count_nonzero(other) - len(ratios), 1)
    lowest = ratios[: max(len(ratios) - needed + 1, 0)]
    ratios = lowest[np.isclose(lowest, ratios[needed - 1 :], _CANCELLED, 0)]
    sums = row - ratios[:, None] * other
    sums[np.abs(sums) <= _CANCELLED * np.abs(row)] = 0
    best = min([row, *sums], key=_complexity) if len(sums) else row
    return None if best is row else best


def _complexity(row: np.ndarray) -> tuple[int, int]:
    sizes = np.sort(np.abs(row[1:]))
    return int(np.count_nonzero(row)), int((np.diff(sizes, prepend=0) > _CANCELLED * sizes).sum())


class _Data(NamedTuple):
    """The root of `[1 x y]`, each column's size, floor and step, and the number of rows."""

    root: np.ndarray
    size: np.ndarray
    floor: np.ndarray
    step: np.ndarray
    rows: int

    def misfit(self, weights: np.ndarray) -> float:
        return float(np.hypot.reduce(self.root @ weights))

    def noise(self, weights: np.ndarray) -> float:
        return float(np.abs(weights) @ self.floor)

    def refit(self, weights: np.ndarray, free: list[int]) -> np.ndarray:
        """`weights` with the `free` ones chosen to minimise the misfit."""
        weights = weights.copy()
        weights[free] = 0
        if free:
            basis, upper = np.linalg.qr(self.root[:, free] / self.size[free])
            weights[free] = -np.linalg.solve(upper, basis.T @ (self.root @ weights))
            weights[free] /= self.size[free]
        return weights

    def simplest(self, subject: int, terms: list[int], first: int) -> np.ndarray:
        """The equation for a column with the fewest terms and digits that fits about as well.

        Its smallest weight from column `first` on is 1, which tends to make the rest whole.
        """
        alone = np.zeros(len(self.size))
        alone[subject] = 1
        best = self.refit(alone, terms)
        spare = max(self.rows - len(terms), 1)
        lenience = self.rows / spare * (_LENIENCE + _LENIENCE_TIMES_ROWS / spare)
        limit = self.misfit(best) * math.sqrt(lenience) + self.noise(best)
        if self.misfit(best) > self.noise(best):
            rounding = np.hypot.reduce(best * self.step) * math.sqrt(_LENIENCE / 12)
            luck = 1 + _LUCK_TIMES_ROWS / max(spare, 15)
            limit = max(limit, min(rounding, luck * self.misfit(best)))
            # A plain sum comes first, or a part that varies by only a step would be dropped.
            summed = np.where(np.abs(np.rint(best)) == 1, np.rint(best), 0)
            summed[:first], others = 0, [i for i in terms if i < first]
            if self.misfit(self.refit(summed, others)) <= limit:
                others = self._needed(summed, others, limit)
                return self._round(self.refit(summed, others), others, limit)

        # Beside a large offset the constant looks idle, until the slopes are rounded.
        terms = sorted({*self._needed(alone, terms, limit), *(i for i in terms if i == 0)})
        weights = self.refit(alone, terms)
        unit = min((i for i in (subject, *terms) if i >= first), key=lambda i: abs(weights[i]))
        free = [i for i in (subject, *terms) if i != unit]
        return self._round(weights / weights[unit], free, limit / abs(weights[unit]))

    def _round(self, weights: np.ndarray, free: list[int], limit: float) -> np.ndarray:
        # The constant goes last, as it makes up for the rounding of the others.
        free = sorted(free, key=lambda i: (i == 0, -self.size[i]))
        while free:
            weights = self._shortened(weights, free.pop(0), free, limit)
        return weights

    def _needed(self, fixed: np.ndarray, terms: list[int], limit: float) -> list[int]:
        """Backward elimination: drop the terms whose loss costs least, many at a time."""
        target = self.root @ fixed
        while terms:
            basis, upper = np.linalg.qr(self.root[:, terms] / self.size[terms])
            inverse = np.linalg.inv(upper)
            cost = np.abs(inverse @ (basis.T @ target)) / np.hypot.reduce(inverse, axis=1)
            terms = [terms[i] for i in np.argsort(-cost, kind="stable")]
            last = np.linalg.qr(np.c_[self.root[:, terms], target]).R[:, -1]
            misfit_of_leading = np.hypot.accumulate(np.abs(last[::-1]))[::-1]
            needed = np.count_nonzero(misfit_of_leading > limit)
            if needed >= len(terms):
                break
            terms = terms[:needed]
        return terms

    def _shortened(
        self, weights: np.ndarray, index: int, free: list[int], limit: float
    ) -> np.ndarray:
        """Round one weight as far as `limit` allows, while the `free` ones make up for it."""
        value, nudge = weights[index], np.zeros_like(weights)
        nudge[index] = 1
        weights, nudge = self.refit(weights, free), self.refit(nudge, free)
        candidates = [_rounded(value, digits) for digits in range(1, _MOST_DIGITS + 1)]
        candidates = [0.0] * (index == 0) + candidates
        for candidate in [round(value), *candidates] if 0.5 < abs(value) < 10 else candidates:
            trial = weights + (candidate - value) * nudge
            trial[index] = candidate
            if self.misfit(trial) <= limit:
                return trial
        return weights
