"""Read frames, series and arrays, and refuse by name what is not a number."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from .._core.rank import default_cutoff

_MOST_NAMED = 10


class Columns(NamedTuple):
    """Finite numbers `(rows, columns)`, with the names, labels and precision that they came in."""

    values: np.ndarray
    names: list[str] | None
    index: Any
    is_vector: bool
    cutoffs: np.ndarray

    def labels(self, prefix: str) -> list[str]:
        return self.names or [f"{prefix}{i}" for i in range(self.values.shape[1])]

    def row_labels(self, positions: np.ndarray) -> list[Any]:
        if self.index is None:
            return positions.tolist()
        return [a if isinstance(a, int) else str(a) for a in self.index[positions].tolist()]


def listing(items: Sequence[Any]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(map(str, items[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")


def read(name: str, data: Any, *, vector_allowed: bool = False, fewest: int = 1) -> Columns:
    """`data` in float32 if all of it is, else in float64.

    It needs `fewest` columns, though a frame of regressors may have none.
    """
    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first")
    single = None
    names, index, is_vector = None, None, isinstance(frame, nw.Series)
    if isinstance(frame, nw.Series):
        frame = frame.alias(frame.name or "").to_frame()
    if isinstance(frame, nw.DataFrame):
        schema = frame.schema
        # The numbers that pandas gives to unnamed columns would read as constants.
        if not any(isinstance(column, int) or column == "" for column in schema):
            names = [str(column) for column in schema]
        single = np.array([isinstance(dtype, nw.Float32) for dtype in schema.values()], bool)
        data, index = _numbers(name, frame, schema), nw.maybe_get_index(frame)
        data, fewest = data[:, 0] if is_vector else data, min(fewest, int(vector_allowed))
    elif isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    # NumPy's stubs and scikit-learn's defaults say less than these arguments allow.
    options: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
    values = check_array(
        data, input_name=name, ensure_2d=not vector_allowed, ensure_min_features=fewest, **options
    )
    if values.ndim == 0:
        raise ValueError(f"{name} is a scalar, but needs one row per sample")
    matrix = values.reshape(len(values), -1)
    single = np.full(matrix.shape[1], values.dtype == np.float32) if single is None else single
    cutoffs = np.where(single, default_cutoff(np.float32), default_cutoff(np.float64))
    columns = Columns(matrix, names, index, values.ndim == 1, cutoffs)
    _refuse_missing(name, columns)
    return columns


def _numbers(name: str, frame: nw.DataFrame[Any], schema: Mapping[str, Any]) -> np.ndarray:
    others = [
        f"{column!r} ({dtype})"
        for column, dtype in schema.items()
        if not (dtype.is_numeric() or dtype == nw.Boolean)
    ]
    if others:
        raise ValueError(
            f"{name} has columns that are not numbers: {listing(others)}. Drop them, convert "
            "them, or encode them as indicators, as OneHotEncoder does."
        )
    if not schema:
        return np.empty((len(frame), 0))
    if len(set(schema.values())) == 1:
        values = np.asarray(frame.to_native())
        if values.dtype != object:
            return values
    # Mixed and nullable columns would otherwise meet as Python objects.
    return np.array([column.cast(nw.Float64).to_numpy() for column in frame.iter_columns()]).T


def _refuse_missing(name: str, columns: Columns) -> None:
    finite = np.isfinite(columns.values)
    if finite.all():
        return
    faults = []
    for column in np.flatnonzero(~finite.all(0)):
        rows = np.flatnonzero(~finite[:, column])
        label = repr(columns.names[column]) if columns.names else column
        first = columns.row_labels(rows[:1])[0]
        more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
        faults.append(f"column {label} (row {first}{more})")
    raise ValueError(
        f"{name} has missing or infinite values (NaN, null or inf) in {listing(faults)}. "
        "Drop those rows or impute them."
    )
