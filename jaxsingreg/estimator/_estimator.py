"""The scikit-learn estimator."""

import functools
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.inputs import as_flag, as_rank, as_resolution, as_rows
from .._regression.result import Fit
from .._regression.stats import SufficientStats
from .._regression.status import Status
from ._auto import Decision, decide
from ._frames import Columns, read
from ._rounding import Rounding, rounding_of
from ._summary import RegressionSummary, summarise
from ._table import Table, as_plain, from_plain, sample_of, solve
from ._typos import find_broken


class SingularRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Least squares for several responses that may obey exact relations.

    Keep every column of shares, compositions or accounts: the estimator finds the rank of
    the noise, telling rounding from noise, and `summary` names the relations. It computes
    in float64 whether or not x64 is on.

    Parameters
    ----------
    fit_intercept
        Fit a constant too.
    resolution
        The step to which `y` was rounded, a scalar or `(p,)`; None if it is exact; or
        "auto" to read the steps from its digits and use them where the result is clear.
    rank
        Keep at most this many noise directions.
    rtol
        The relative size below which a direction is floating-point error.

    Attributes
    ----------
    coef_, intercept_
        `(p, n)` and `(p,)`, or `(n,)` and a number if `y` was 1-D.
    cov_, rank_
        The `(p, p)` noise covariance, with divisor N, and its rank.
    relations_
        `(p - rank_, p)` orthonormal rows `w` with `w @ cov_ = 0`.
    resolution_
        The `(p,)` steps used, 0 for an exact column, or None.
    n_features_in_, feature_names_in_, target_names_in_
        The number of regressors; their names and the responses', if they had any.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsingreg.estimator import SingularRegression
    >>> rng = np.random.default_rng(0)
    >>> x, shares = rng.normal(size=(50, 1)), rng.dirichlet([2, 3], 50).round(3)
    >>> model = SingularRegression().fit(x, shares)
    >>> model.rank_, model.summary().relations
    (1, ['y0 + y1 = 1'])
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        resolution: Any = "auto",
        rank: int | None = None,
        rtol: float | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.resolution = resolution
        self.rank = rank
        self.rtol = rtol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `(N, p)` or `(N,)` responses on `(N, n)` regressors.

        `X` may be None, or a frame without columns, to fit the means alone. Weights count
        rows: a weight of 2 is the row twice.
        """
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        responses = read("y", y, vector_allowed=True)
        X = np.empty((len(responses.values), 0)) if (absent := X is None) else X
        regressors = read("X", X, fewest=0 if absent else 1)
        table, positions = self._table(regressors, responses, sample_weight)
        sample = sample_of(len(table.y))

        rank = as_rank(self.rank, table.y.shape[1])
        stats = table.compress()
        decision, rounding = self._decide(table, stats, sample)
        broken = find_broken(table, sample, decision, rounding)
        fit, resolution = decision.fit, decision.resolution
        if rank is not None:
            # Steps that reveal nothing would only distort which direction is weakest.
            is_idle = isinstance(self.resolution, str) and not decision.by_rounding
            resolution = None if is_idle else resolution
            fit = solve(stats, rank=rank, resolution=resolution, rtol=self.rtol)
        if fit.status & Status.NONFINITE:
            raise ValueError("the covariance of these data overflows float64; rescale them")

        validate_data(self, X, skip_check_array=True)
        names = [*regressors.labels("x"), *responses.labels("y")]
        self._stats = stats
        self._record: dict[str, Any] = {
            "format": 1,
            "options": {"rank": self.rank, "resolution": resolution, "rtol": self.rtol},
            "names": names,
            "steps": rounding.step,
            "doubt": decision.doubt,
            "broken": [
                (equation.text(names), responses.row_labels(positions[rows]))
                for equation, rows in broken
            ],
        }
        self._publish(fit, responses)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The mean response for each row, `(N, p)`, or `(N,)` if `y` was 1-D."""
        check_is_fitted(self)
        x = read("X", X, fewest=min(self.coef_.shape[-1], 1)).values
        validate_data(self, X, reset=False, skip_check_array=True)
        return x @ self.coef_.T + self.intercept_

    def summary(self, level: float = 0.95) -> RegressionSummary:
        """The ranks, the relations by name, and the coefficients with intervals at `level`."""
        return summarise(self.fit_, self._stats, self._record, level)

    @functools.cached_property
    def fit_(self) -> Fit:
        """The underlying `Fit`, for standard errors, intervals and `linear_hypothesis`."""
        check_is_fitted(self)
        return solve(self._stats, **self._record["options"])

    @functools.cached_property
    def _stats(self) -> SufficientStats:
        return from_plain(self._record["stats"])

    def __getstate__(self) -> dict[str, Any]:
        # The classes of results change between releases, so none of them is stored.
        state = dict(vars(self))
        state.pop("fit_", None)
        if (stats := state.pop("_stats", None)) is not None:
            state["_record"] = {"stats": as_plain(stats)} | self._record
        return state

    def _table(
        self, regressors: Columns, responses: Columns, sample_weight: Any
    ) -> tuple[Table, np.ndarray]:
        """The rows of positive weight, and their positions."""
        x, y = regressors.values, responses.values
        if len(x) != len(y):
            raise ValueError(f"X has {len(x)} rows but y has {len(y)}")
        intercept = as_flag("fit_intercept", self.fit_intercept)
        cutoffs = regressors.cutoffs, responses.cutoffs
        table, positions = Table(x, y, None, intercept, self.rtol, cutoffs), np.arange(len(y))
        if sample_weight is None:
            return table, positions
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(y), sample_weight)
        weights = np.asarray(as_rows(x[:, :0], y[:, :1], np.asarray(sample_weight)).weights, float)
        table, positions = table._replace(weights=weights), np.flatnonzero(weights)
        return table if weights.all() else table.take(positions), positions

    def _decide(
        self, table: Table, stats: SufficientStats, sample: np.ndarray
    ) -> tuple[Decision, Rounding]:
        if isinstance(self.resolution, str):
            if self.resolution != "auto":
                raise ValueError(
                    f'resolution is {self.resolution!r}, but must be "auto", None or the steps'
                )
            rounding = rounding_of(table.y[sample])
            return decide(table, stats, rounding), rounding
        responses = table.y.shape[1]
        steps = as_resolution(self.resolution, responses)
        steps = None if steps is None else np.array(steps, float)
        rounding = Rounding.given(np.zeros(responses) if steps is None else steps)
        return Decision(solve(stats, resolution=steps, rtol=self.rtol), steps), rounding

    def _publish(self, fit: Fit, responses: Columns) -> None:
        coef, intercept = np.array(fit.coef), np.array(fit.intercept)
        self.__dict__["fit_"] = fit
        self.coef_ = coef[0] if responses.is_vector else coef
        self.intercept_ = float(intercept[0]) if responses.is_vector else intercept
        self.cov_, self.rank_ = np.array(fit.cov), int(fit.rank)
        self.relations_ = np.array(fit.relations[: len(coef) - self.rank_])
        self.resolution_ = self._record["options"]["resolution"]
        self.__dict__.pop("target_names_in_", None)
        if responses.names:
            self.target_names_in_ = np.array(responses.names, object)
