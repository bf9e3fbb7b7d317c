"""Turn what users hold into arrays, and refuse what cannot be right."""

import dataclasses
import numbers
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .arithmetic import pad_to
from .host import holds_jax, is_traced, is_widened
from .rank import default_cutoff

MAX_COLUMNS = 20_000
_WORKING_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

T = TypeVar("T")
Data = Array | np.ndarray


def as_array(name: str, value: Any) -> Data:
    """A real floating array; host data stay on the host."""
    if isinstance(value, Array) and value.dtype in _WORKING_DTYPES:
        return value
    if dataclasses.is_dataclass(value):
        raise TypeError(f"{name} must be an array of numbers, not a {type(value).__name__}")
    array = jnp.asarray(value) if holds_jax(value) else _host_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex ({array.dtype}); only real data are supported")
    if array.dtype in _WORKING_DTYPES:
        return array
    if array.ndim > 1 and array.shape[-1] > MAX_COLUMNS:
        return array  # converting it would come before the caller could refuse it
    is_half = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(np.float32 if is_half else float)


def _host_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asanyarray(value)
        if array.dtype.kind in "USmM":
            raise TypeError(f"its dtype is {array.dtype}")
        if array.ndim > 1 and array.shape[-1] > MAX_COLUMNS:
            return array
        if array.dtype.kind == "O" and hasattr(value, "to_numpy") and hasattr(value, "isna"):
            return value.to_numpy(float, na_value=np.nan)
        if array.dtype.kind == "O" or np.ma.isMaskedArray(array):
            array = np.ma.filled(array.astype(float), np.nan)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not an array of numbers: {error}") from None
    return np.asarray(array, array.dtype.newbyteorder("="))


def as_columns(name: str, value: Any) -> Data:
    """A `(rows, columns)` array, where one dimension means one column."""
    array = as_array(name, value)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be (N,) or (N, columns); "
            "use jax.vmap for a batch of problems"
        )
    return array[:, None] if array.ndim == 1 else array


def working_dtype(*arrays: Data) -> np.dtype:
    if is_widened() or any(array.dtype == np.float64 for array in arrays):
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float32)


def cutoff_for(array: Data) -> float:
    """The relative error that `array` carries once JAX holds it."""
    return default_cutoff(jax.dtypes.canonicalize_dtype(array.dtype))


def check_width(name: str, columns: int, hint: str = "") -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{name}: {columns} columns exceed the limit of {MAX_COLUMNS}{hint}")


def check_finite(
    name: str, array: Data, ignored: np.ndarray | None = None, first_row: int = 0
) -> None:
    """Refuse non-finite host data. In JAX arrays they become NaN results instead."""
    if not isinstance(array, np.ndarray):
        return
    finite = np.isfinite(array)
    if ignored is not None:
        finite[ignored] = True
    if not finite.all():
        index = np.unravel_index(np.argmin(finite), finite.shape)
        labels = {1: ["entry"], 2: ["row", "column"]}.get(array.ndim, ["index"] * array.ndim)
        places = [i + first_row * (axis == 0) for axis, i in enumerate(index)]
        place = ", ".join(f"{label} {i}" for label, i in zip(labels, places, strict=True))
        raise ValueError(f"{name} holds {array[index]}" + (f" at {place}" if place else ""))


def as_vector(name: str, value: Any, length: int) -> Data:
    """A finite `(length,)` array, from one or from a scalar."""
    array = as_array(name, value)
    if array.shape not in ((), (length,)):
        raise ValueError(f"{name} has shape {array.shape}, but must be a scalar or ({length},)")
    check_finite(name, array)
    return array if array.ndim else array.reshape(1).repeat(length)


class Rows(NamedTuple):
    """Checked regression data."""

    x: Data
    y: Data
    weights: Data | None


def as_rows(x: Any, y: Any, weights: Any = None, *, first_row: int | None = None) -> Rows:
    """Check regression data. A chunk of a stream has a `first_row`, and may be empty."""
    x, y = as_columns("x", x), as_columns("y", y)
    hint = "; samples must be rows, and these data look transposed"
    if len(x) != len(y):
        transposed = x.shape[1] == y.shape[1] > 1 or x.shape[1] == len(y) or y.shape[1] == len(x)
        raise ValueError(
            f"x has shape {x.shape} and y has shape {y.shape}, but both need one row per "
            f"sample{hint if transposed else ''}"
        )
    check_width("x and y", x.shape[1] + y.shape[1], hint if len(x) < x.shape[1] else "")
    is_whole, first_row = first_row is None, first_row or 0
    if (is_whole and len(y) == 0) or y.shape[1] == 0:
        raise ValueError(f"y has shape {y.shape}, but needs at least one row and one column")
    weights = None if weights is None else _as_weights(weights, len(x), first_row)
    if is_whole and isinstance(weights, np.ndarray) and not weights.any():
        raise ValueError("weights are all zero, so there are no rows")
    if not is_traced(weights) and not (holds_jax(x) and holds_jax(y)):
        ignored = None if weights is None else np.asarray(weights) == 0
        check_finite("x", x, ignored, first_row)
        check_finite("y", y, ignored, first_row)
    return Rows(x, y, weights)


def padded(rows: Rows, count: int) -> Rows:
    """The same data in `count` rows: the new ones have weight zero."""
    if count == len(rows.x):
        return rows
    xp = jnp if holds_jax(rows) else np
    weights = xp.ones(len(rows.x), rows.x.dtype) if rows.weights is None else rows.weights

    def longer(a: Any) -> Data:
        if xp is jnp:
            return pad_to(a, count)
        # One copy pads and leaves the row-major order that JAX wants.
        result = np.zeros((count, *a.shape[1:]), a.dtype)
        result[: len(a)] = a
        return result

    return Rows(longer(rows.x), longer(rows.y), longer(weights))


def _as_weights(value: Any, rows: int, first_row: int) -> Data:
    weights = as_array("weights", value)
    if weights.shape != (rows,):
        raise ValueError(f"weights has shape {weights.shape}, but must be ({rows},)")
    if isinstance(weights, np.ndarray):
        bad = ~np.isfinite(weights) | (weights < 0)
        if bad.any():
            row = np.argmax(bad)
            raise ValueError(
                f"weights holds {weights[row]} at row {first_row + row}; they must be finite "
                "and not negative"
            )
    return weights


def as_coef(value: Any, responses: int, regressors: int) -> Data:
    coef, shape = as_array("coef", value), (responses, regressors)
    if coef.shape != shape:
        raise ValueError(f"coef has shape {coef.shape}, but x and y need (p, n) = {shape}")
    check_finite("coef", coef)
    return coef


def as_weight_rows(name: str, value: Any, widths: dict[int, str], least: int = 1) -> Data:
    """Finite rows of one of the named `widths`, where one dimension means one row."""
    array = as_array(name, value)
    rows = array[None] if array.ndim == 1 else array
    if rows.ndim != 2 or rows.shape[1] not in widths or len(rows) < least:
        allowed = " or ".join(f"{label} = {width}" for width, label in widths.items())
        raise ValueError(f"{name} has shape {array.shape}, but needs rows of {allowed} weights")
    check_finite(name, rows)
    return rows


def as_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    return int(value)


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def as_integers(name: str, value: Any, ndim: int) -> Data:
    """One integer, or with `ndim=1` a list of them."""
    traced = holds_jax(value) and is_traced(jnp.asarray(value))
    array = jnp.asarray(value) if traced else np.asarray(value)
    if array.ndim > ndim or (array.size and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be {'indices' if ndim else 'an integer'}, not {value!r}")
    return array.reshape(-1) if ndim else array


def as_bounded(name: str, value: Any, least: int, most: int) -> Data:
    """An integer, whose range is checked here unless it is traced."""
    count = as_integers(name, value, 0)
    if not is_traced(count) and not least <= count <= most:
        raise ValueError(f"{name} is {count}, but must lie between {least} and {most}")
    return count.astype(np.int32)


def as_rank(rank: Any, most: int) -> Data | None:
    return None if rank is None else as_bounded("rank", rank, 0, most)


def as_resolution(resolution: Any, responses: int) -> Data | None:
    if resolution is None:
        return None
    if isinstance(resolution, str):
        raise TypeError(
            f"resolution is {resolution!r}, but must be steps; "
            "jaxsingreg.estimator.detect_resolution(y) reads them from the data"
        )
    steps = as_vector("resolution", resolution, responses)
    if not is_traced(steps) and not (np.asarray(steps) >= 0).all():
        raise ValueError(f"resolution is {resolution}, but steps cannot be negative")
    return steps


def as_rtol(rtol: Any) -> Data | None:
    if rtol is None:
        return None
    if isinstance(rtol, bool) or not (isinstance(rtol, numbers.Real) or np.shape(rtol) == ()):
        raise TypeError(f"rtol must be a number, not {rtol!r}")
    array = as_array("rtol", rtol)
    if not is_traced(array) and not 0 <= float(array) < 1:
        raise ValueError(f"rtol is {rtol}, but must lie in [0, 1)")
    return array


def as_level(level: Any) -> Data:
    array = as_array("level", level)
    if array.shape != () or not (is_traced(array) or 0 < float(array) < 1):
        raise ValueError(f"level is {level}, but must be a number between 0 and 1, such as 0.95")
    return array


def out_of_range(option: Array | None, below: float) -> Array | bool:
    """Whether a traced option, which could not be refused, lies outside `[0, below)`."""
    return False if option is None else ~((option >= 0) & (option < below)).all()


def cast(tree: Any, dtype: np.dtype) -> Any:
    """Every floating leaf in `dtype`."""
    return jax.tree.map(
        lambda a: jnp.asarray(a, dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
    )


def blank_where(failed: Array, tree: T) -> T:
    """NaN in every floating leaf if `failed`. No derivative passes through a failure."""
    return jax.tree.map(
        lambda a: jnp.where(failed, jnp.nan, a) if jnp.issubdtype(a.dtype, jnp.floating) else a,
        tree,
    )
