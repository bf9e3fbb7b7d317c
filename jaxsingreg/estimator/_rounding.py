"""Read from the digits of each column how it was rounded."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._core.rank import default_cutoff
from ._frames import read
from ._table import sample_of

# Parsing and arithmetic disturb the digits after these.
_DIGITS = 14
_TENS = 10 ** np.arange(_DIGITS + 1)
_FLOAT32_DIGITS = 6
# The step whose floor, twice step / sqrt(12), is the cutoff that `fit` gives float32 data.
_FLOAT32_STEP = math.sqrt(3) * default_cutoff(np.float32)
# Indicators, ratings and small counts are not rounded. Nor are they when a code such as 99
# for "no answer" widens their spread, so their values are counted too.
_FEWEST_STEPS, _FEWEST_VALUES = 5, 10
# This many large values do not all end in a zero by chance.
_FEWEST_COARSE = 5


class Rounding(NamedTuple):
    """How each column was rounded.

    Attributes
    ----------
    step
        The root mean square of the step over the rows, or 0 for an exact column.
    binary
        The part of `step` that is due to float32, and so is not in doubt.
    absolute, relative
        The step of a value `v` is at most `absolute + relative * abs(v)`.
    """

    step: np.ndarray
    binary: np.ndarray
    absolute: np.ndarray
    relative: np.ndarray

    @classmethod
    def given(cls, step: np.ndarray) -> "Rounding":
        return cls(step, 0 * step, step, 0 * step)


def detect_resolution(y: Any) -> np.ndarray:
    """The step to which each column of `y` was rounded, for the `resolution` of a fit.

    A column printed to fixed decimals has a power of ten as its step; one printed to
    significant digits, the root mean square of its steps. A column of float32 values, even
    after a trip through text, gets the step that amounts to float32's cutoff. Indicators,
    ratings and small counts are exact and get 0, as does full precision.

    This looks at `y` alone. `SingularRegression` also checks that the relations which the
    steps reveal are clear, and keeps the steps that it used in `resolution_`.

    Parameters
    ----------
    y
        A frame, series or array, `(N,)` or `(N, p)`. At most 512 of its rows are read.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsingreg.estimator import detect_resolution
    >>> z = np.random.default_rng(0).normal(size=100)
    >>> print(detect_resolution(np.column_stack([z.round(2), z > 0, z])))
    [0.01 0.   0.  ]
    """
    values = read("y", y, vector_allowed=True).values
    return rounding_of(values[sample_of(len(values))]).step


def rounding_of(rows: np.ndarray) -> Rounding:
    """The rounding of the columns of a few rows."""
    values = np.sort(np.array(rows.T, np.float64, order="C"))
    digits = _Digits.of(values)
    single = _holds_float32(values, digits)
    if single.any():
        values = np.where(single[:, None], _decimals_behind(values, digits), values)
        digits = _Digits.of(values)

    # In units of the largest power of ten, squares neither overflow nor vanish.
    unit = digits.power.max(1)
    scaled = values / unit[:, None]
    grid = np.gcd.reduce(np.rint(scaled * _TENS[_DIGITS - 1]).astype(np.int64), 1)
    zeros = _trailing_zeros(grid)
    fixed = np.where(zeros > 0, 10.0 ** (np.rint(np.log10(unit)) + zeros + 1 - _DIGITS), 0)

    relative = np.where(digits.count < _DIGITS, 10.0 ** (1 - digits.count), 0)
    steps = digits.power * relative[:, None]
    is_new = np.diff(values, prepend=-np.inf) > 0
    floating = (is_new & (steps > 2 * fixed[:, None])).sum(1) >= _FEWEST_COARSE
    step = np.where(floating, np.maximum(unit * _rms(steps / unit[:, None]), fixed), fixed)

    spacing = np.maximum(grid / _TENS[_DIGITS - 1], step / unit)
    rounded = scaled.std(1) >= _FEWEST_STEPS * spacing
    rounded &= is_new.sum(1) >= min(_FEWEST_VALUES, len(rows) / 2)
    binary = single * _FLOAT32_STEP * unit * _rms(scaled)
    return Rounding(
        step=np.maximum(rounded * step, binary),
        binary=binary,
        absolute=rounded * fixed + binary,
        relative=rounded * floating * relative + single * _FLOAT32_STEP,
    )


class _Digits(NamedTuple):
    """Each value's leading power of ten and its digits; how many of them each column uses."""

    power: np.ndarray
    mantissa: np.ndarray
    count: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Digits":
        size = np.abs(values)
        power = 10.0 ** np.floor(np.log10(np.maximum(size, 1e-280)))
        mantissa = np.rint(size / power * _TENS[_DIGITS - 1]).astype(np.int64)
        return cls(power, mantissa, _DIGITS - _trailing_zeros(np.gcd.reduce(mantissa, 1)))


def _trailing_zeros(integers: np.ndarray) -> np.ndarray:
    return (integers[..., None] % _TENS[1:] == 0).sum(-1)


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(1))


def _holds_float32(values: np.ndarray, digits: _Digits) -> np.ndarray:
    """Whether a column of many digits is float32 values, to the last digit of each."""
    single = digits.count > _FLOAT32_DIGITS + 1
    if not single.any():
        return single
    with np.errstate(over="ignore"):
        error = np.abs(values.astype(np.float32) - values) / digits.power * _TENS[_DIGITS - 1]
    # Counting zeros is slow, and most columns of full precision fail on the values with none.
    single &= ((error < 1) | (digits.mantissa % 10 == 0)).all(1)
    last_digit = _TENS[_trailing_zeros(digits.mantissa[single])]
    single[single] = (error[single] < last_digit / 2 + 0.5).all(1)
    small_integers = (values == np.rint(values)).all(1) & (np.abs(values).max(1) < 2**24)
    return single & ~small_integers


def _decimals_behind(values: np.ndarray, digits: _Digits) -> np.ndarray:
    """Columns of short decimals that were stored in float32, as they were before."""
    step = digits.power / _TENS[_FLOAT32_DIGITS - 1]
    short = np.rint(values / step) * step
    close = np.abs(short - values) <= np.finfo(np.float32).eps * np.abs(values)
    return np.where(close.all(1, keepdims=True), short, values)
