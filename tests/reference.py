"""The estimator from its definition, in 200 digits, for data of exactly known rank."""

from typing import NamedTuple

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 200


class Reference(NamedTuple):
    coef: np.ndarray
    cov: np.ndarray
    rank: int
    x_rank: int
    nll: float
    projector: np.ndarray
    x_projector: np.ndarray
    fitted: np.ndarray


def _floats(matrix):
    return np.array(matrix.tolist(), float)


def _spectral(matrix, size):
    """The pseudo-inverse and non-zero eigenvalues of a symmetric matrix."""
    values, vectors = mp.eigsy(matrix)
    kept = [value if value > size * mp.mpf(10) ** -110 else 0 for value in values]
    inverse = vectors * mp.diag([1 / v if v else 0 for v in kept]) * vectors.T
    return inverse, [v for v in kept if v]


def reference_fit(x, y, x_units, y_units, intercept=False):
    """The fit of integer `x` and `y` with each column multiplied by its unit."""
    rows, n = x.shape
    z = np.hstack([x, y]).astype(np.int64).astype(object)
    sums = z.sum(0) * int(intercept)
    units = mp.diag([*x_units, *y_units])
    moments = units * mp.matrix((rows * z.T @ z - np.outer(sums, sums)).tolist()) * units
    moments /= rows**2
    size = mp.norm(moments)
    inverse, x_values = _spectral(moments[:n, :n], size)
    coef = moments[n:, :n] * inverse
    cov = moments[n:, n:] - coef * moments[:n, n:]
    cov_inverse, values = _spectral(cov, size)
    means = (sums / rows).astype(float)
    unitless = _floats(coef * units[:n, :n])
    return Reference(
        coef=_floats(coef),
        cov=_floats(cov),
        rank=len(values),
        x_rank=len(x_values) + intercept,
        nll=float(rows * mp.fsum(mp.log(2 * mp.pi * mp.e * v) for v in values) / 2),
        projector=_floats(cov * cov_inverse),
        x_projector=_floats(moments[:n, :n] * inverse),
        fitted=(x - means[:n]) @ unitless.T + means[n:] * y_units,
    )
