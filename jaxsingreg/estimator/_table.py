"""The rows of a fit, their compression, and the plain form in which it is stored."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.host import in_float64
from .._core.inputs import Rows, padded
from .._core.merge import combine, one_tier
from .._core.reduce import Triangle
from .._regression.result import Fit
from .._regression.stats import READ_ELEMENTS, SufficientStats, carriers_of, from_chunk

# Digits and typing errors are looked for in this many rows. Shorter tables are padded to
# the same length, so that folds and samples all share one compilation.
SAMPLE_ROWS = 512


@functools.lru_cache(maxsize=16)
def sample_of(rows: int) -> np.ndarray:
    """Positions of some rows: irregular, since tables have periods, but always the same."""
    if rows <= SAMPLE_ROWS:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, SAMPLE_ROWS, replace=False))


class Table(NamedTuple):
    """Checked rows, and the options that every fit of them shares."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    intercept: bool
    rtol: float | None
    cutoffs: tuple[np.ndarray, np.ndarray]

    def take(self, rows: np.ndarray) -> "Table":
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(x=self.x[rows], y=self.y[rows], weights=weights)

    def compress(self) -> SufficientStats:
        """Float64 statistics on the device. Those of a short table are not waited for."""
        x, y, weights = padded(Rows(self.x, self.y, self.weights), max(len(self.y), SAMPLE_ROWS))
        with in_float64():
            if x.size + y.size <= READ_ELEMENTS:
                stats = from_chunk(x, y, weights, self.intercept, 0)
            else:
                stats = SufficientStats.from_data(x, y, intercept=self.intercept, weights=weights)
        return dataclasses.replace(stats, _cutoffs=self.cutoffs)

    def residuals(self, fit: Fit, directions: Any) -> np.ndarray:
        """The residuals along each row of `directions`, as `(directions, rows)`."""
        along = directions @ self.y.T
        along -= (directions @ fit.coef) @ self.x.T
        along -= (directions @ fit.intercept)[:, None]
        return along


def solve(stats: SufficientStats, **options: Any) -> Fit:
    """The fit as float64 NumPy arrays, whether or not x64 is on."""
    with in_float64():
        return jax.tree.map(np.array, stats.fit(**options))


def as_plain(stats: SufficientStats) -> dict[str, Any]:
    """The statistics as NumPy arrays and numbers. Pickles hold this, so keep its meaning.

    `factor`, `shift`, `nobs` and `rows_used` are those of the `Triangle` of `[1 x y]`, and
    `cutoffs` the relative rounding of each column of `[x y]`.
    """
    with in_float64():
        triangle = jax.tree.map(np.array, _combined(stats))
    layout = {"regressors": stats._regressors, "intercept": stats._intercept}
    return triangle._asdict() | layout | {"cutoffs": np.concatenate(stats._cutoffs)}


def from_plain(plain: dict[str, Any]) -> SufficientStats:
    triangle = Triangle(*(plain[field] for field in ("factor", "shift", "nobs", "rows_used")))
    cutoffs = tuple(np.split(plain["cutoffs"], [plain["regressors"]]))
    with in_float64():
        return _restored(triangle, cutoffs, plain["regressors"], plain["intercept"])


def root_of(plain: dict[str, Any]) -> np.ndarray:
    """`R` for which `|R a|` is the root mean square of `[1 x y] a` over the rows.

    Without an intercept the first column is zero.
    """
    factor = plain["factor"]
    if not plain["intercept"]:
        return np.pad(factor, ((1, 0), (1, 0)))
    return factor + np.outer(factor[:, 0], np.r_[0, plain["shift"]])


@jax.jit
def _combined(stats: SufficientStats) -> Triangle:
    return combine(stats._tiers.triangles)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _restored(triangle: Triangle, cutoffs: Any, n: int, intercept: bool) -> SufficientStats:
    carriers = carriers_of(triangle, intercept)
    return SufficientStats(one_tier(triangle), carriers, cutoffs, n, intercept)
