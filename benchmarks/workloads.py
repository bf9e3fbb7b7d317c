"""The problems that are timed, and the check of their answers."""

from typing import Any, NamedTuple

import numpy as np

MEMBERS_CHECKED = 8


class Workload(NamedTuple):
    systems: int
    rows: int
    regressors: int
    responses: int
    target: float
    shared_x: bool = False

    @property
    def rank(self) -> int:
        return max(self.responses // 2, 1)

    def draw(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        systems, rows, n, p = self[:4]
        x = rng.standard_normal((rows, n) if self.shared_x else (systems, rows, n))
        mixing = np.linalg.qr(rng.standard_normal((systems, p, self.rank)))[0].mT
        y = x @ rng.standard_normal((systems, n, p))
        y += rng.standard_normal((systems, rows, self.rank)) @ mixing
        return x.astype(dtype), y.astype(dtype)


CORE = {
    "tiny": Workload(65536, 16, 3, 2, target=5),
    "small": Workload(8192, 100, 5, 5, target=2.5),
    "medium": Workload(512, 500, 16, 8, target=2.5),
    "large": Workload(8, 4000, 128, 64, target=2),
    "tall": Workload(1, 10**6, 20, 10, target=8),
}
SHARED = {"small, shared x": Workload(8192, 100, 5, 5, target=1.5, shared_x=True)}
NEIGHBOURS = {
    "tiny+": Workload(50001, 21, 4, 2, target=5),
    "small+": Workload(7001, 131, 6, 4, target=2.5),
    "medium+": Workload(401, 613, 13, 11, target=2.5),
    "large+": Workload(6, 5003, 100, 70, target=2),
    "tall+": Workload(1, 1_300_021, 15, 8, target=8),
}


def check_answers(name: str, answer: Any, x: np.ndarray, y: np.ndarray, rank: int) -> None:
    """Hold a few members of `(coef, cov, rank, nll)` against NumPy in float64."""
    coef, cov, ranks, nll = answer
    tolerance = np.finfo(y.dtype).eps ** 0.5 * 10
    for index in set(np.linspace(0, len(y) - 1, MEMBERS_CHECKED, dtype=int).tolist()):
        a, b = (x if x.ndim == 2 else x[index]).astype(float), y[index].astype(float)
        solution = np.linalg.lstsq(a, b)[0]
        residuals = b - a @ solution
        expected = residuals.T @ residuals / len(b)
        logs = np.log(2 * np.pi * np.e * np.linalg.eigvalsh(expected)[-rank:])
        for got, right in (
            (coef[index], solution.T),
            (cov[index], expected),
            (nll[index] / len(b), logs.sum() / 2),
            (ranks[index], rank),
        ):
            np.testing.assert_allclose(got.tolist(), right, tolerance, tolerance, err_msg=name)
