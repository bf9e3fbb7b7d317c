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
_ONE = _TENS[-2]
_FLOAT32_DIGITS = 6
# The step whose floor, twice step / sqrt(12), is the cutoff that `fit` gives float32 data.
_FLOAT32_STEP = math.sqrt(3) * default_cutoff(np.float32)
# Indicators, ratings and small counts are not rounded. Nor are they when a code such as 99
# for "no answer" widens their spread, so their values are counted too.
_FEWEST_STEPS, _FEWEST_VALUES = 5, 10
# Nor are years and serial numbers: whole, with few gaps, and spread nearly evenly.
_FILLED, _EVEN_SPREAD = 0.9, 0.9 / math.sqrt(12)
# This many large values do not all end in a zero by chance.
_FEWEST_COARSE = 5
# Decimals pass for float32 by chance at most once in two to this power.
_FLOAT32_EVIDENCE = 10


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

    def only(self, columns: np.ndarray | bool) -> "Rounding":
        """The same, with the decimals of all other columns taken as exact."""
        return self._replace(step=np.where(columns, self.step, self.binary))


def detect_resolution(y: Any) -> np.ndarray:
    """The step to which each column of `y` was rounded, for the `resolution` of a fit.

    A column printed to fixed decimals has a power of ten as its step; one printed to
    significant digits, the root mean square of its steps. A column of float32 values, even
    after a trip through text, gets the step that amounts to float32's cutoff. Indicators,
    ratings, small counts, years and serial numbers are exact and get 0, as does full precision.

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
    digits = _Digits.of(np.sort(np.array(rows.T, np.float64, order="C")))
    single = _holds_float32(digits)
    if single.any():
        digits = _Digits.of(np.where(single[:, None], _decimals_behind(digits), digits.values))
    values, is_new, power, _, relative, unit, grid, fixed = digits

    steps = power * relative[:, None]
    floating = (is_new & (steps > 2 * fixed[:, None])).sum(1) >= _FEWEST_COARSE
    step = np.where(floating, np.maximum(unit * _rms(steps / unit[:, None]), fixed), fixed)

    scaled, spacing = values / unit[:, None], np.maximum(grid, step / unit)
    spread, width, distinct = scaled.std(1), scaled[:, -1] - scaled[:, 0], is_new.sum(1)
    is_even = (distinct * spacing > _FILLED * width) & (spread > _EVEN_SPREAD * width)
    rounded = (spread >= _FEWEST_STEPS * spacing) & ~(is_even & (fixed >= 1))
    rounded &= distinct >= min(_FEWEST_VALUES, len(rows) / 2)
    binary = single * _FLOAT32_STEP * unit * _rms(scaled)
    return Rounding(
        step=np.maximum(rounded * step, binary),
        binary=binary,
        absolute=(rounded | (fixed < 1)) * fixed + binary,
        relative=rounded * floating * relative + single * _FLOAT32_STEP,
    )


class _Digits(NamedTuple):
    """The decimal form of sorted `(columns, rows)` values.

    Attributes
    ----------
    is_new, power, mantissa
        Per value: whether it differs from the one before; its leading power of ten; its digits.
    relative
        Per column: the last digit that it uses, over `power`, or 0 if it uses all.
    unit
        The largest `power`, in which squares neither overflow nor vanish.
    grid, fixed
        The greatest common divisor, in `unit`; the largest power of ten among its divisors.
    """

    values: np.ndarray
    is_new: np.ndarray
    power: np.ndarray
    mantissa: np.ndarray
    relative: np.ndarray
    unit: np.ndarray
    grid: np.ndarray
    fixed: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Digits":
        power = 10.0 ** np.floor(np.log10(np.maximum(np.abs(values), 1e-280)))
        unit = power.max(1)
        mantissa = np.rint(values / power * _ONE).astype(np.int64)
        grid = np.gcd.reduce(np.rint(values / unit[:, None] * _ONE).astype(np.int64), 1, initial=0)
        zeros = _trailing_zeros(np.stack([np.gcd.reduce(mantissa, 1), grid]))
        last = zeros + 1 - _DIGITS
        relative = (zeros[0] > 0) * 10.0 ** last[0]
        fixed = (zeros[1] > 0) * 10.0 ** (last[1] + np.rint(np.log10(unit)))
        is_new = np.diff(values, prepend=-np.inf) > 0
        return cls(values, is_new, power, mantissa, relative, unit, grid / _ONE, fixed)


def _trailing_zeros(integers: np.ndarray) -> np.ndarray:
    return (integers[..., None] % _TENS[1:] == 0).sum(-1)


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(1))


def _holds_float32(digits: _Digits) -> np.ndarray:
    """Whether a column of many digits is float32 values, to the last digit of each."""
    single = digits.relative < 0.5 / _TENS[_FLOAT32_DIGITS]
    if not single.any():
        return single
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = digits.values.astype(np.float32)
        error = np.abs(nearest - digits.values) / digits.power * _ONE
        apart = np.spacing(np.abs(nearest))
    # Counting zeros is slow, and most columns of full precision fail on the values with none.
    single &= ((error < 1) | (digits.mantissa % 10 == 0)).all(1)
    last_digit = _TENS[_trailing_zeros(digits.mantissa[single])]
    single[single] = (error[single] < last_digit / 2 + 0.5).all(1)
    # Where decimals lie further apart than float32 values, any of them passes.
    step = digits.power * np.maximum(digits.relative, 1 / _ONE)[:, None]
    odds = apart[single] / np.maximum(step, digits.fixed[:, None])[single]
    bits = np.log2(np.maximum(odds, 1)) * (digits.is_new & (nearest != 0))[single]
    single[single] = bits.sum(1) > _FLOAT32_EVIDENCE
    return single


def _decimals_behind(digits: _Digits) -> np.ndarray:
    """Columns of short decimals that were stored in float32, as they were before."""
    values, step = digits.values, digits.power / _TENS[_FLOAT32_DIGITS - 1]
    short = np.rint(values / step) * step
    close = np.abs(short - values) <= np.finfo(np.float32).eps * np.abs(values)
    return np.where(close.all(1, keepdims=True), short, values)
