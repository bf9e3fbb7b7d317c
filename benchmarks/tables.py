"""The scikit-learn estimator beside statsmodels' `MultivariateLS`, on data frames."""

from typing import Any

import jax
import numpy as np

from .timing import milliseconds, print_table, race, seconds, verdict

TARGET = 1
# N, n, p.
SHAPES = [(10**4, 5, 4), (10**4, 20, 10), (10**5, 5, 4), (10**5, 20, 10), (10**6, 20, 10)]


def _frames(rows: int, n: int, p: int, dtype: np.dtype) -> tuple[Any, Any]:
    """Shares to four decimals, so that "auto" has all of its work to do."""
    import pandas as pd

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, n))
    moves = x @ rng.standard_normal((n, p)) / np.sqrt(n) + rng.standard_normal((rows, p))
    y = (1 + (moves - moves.mean(1, keepdims=True)) / 10) / p
    x, y = (pd.DataFrame(a.astype(dtype)) for a in (x, y.round(4)))
    return x.add_prefix("x"), y.add_prefix("share")


def _row(shape: tuple[int, int, int], dtype: np.dtype, rounds: int) -> dict[str, str]:
    from statsmodels.multivariate.multivariate_ols import MultivariateLS
    from statsmodels.tools import add_constant

    from jaxsingreg.estimator import SingularRegression

    x, y = _frames(*shape, dtype)
    design = add_constant(x)
    rivals = {
        "ours": lambda: SingularRegression().fit(x, y),
        "statsmodels": lambda: MultivariateLS(y, add_constant(x)).fit(),
        "statsmodels, constant given": lambda: MultivariateLS(y, design).fit(),
    }
    jax.clear_caches()
    cold = seconds(rivals["ours"])
    ours, theirs, _ = (run() for run in rivals.values())
    assert ours.rank_ == shape[2] - 1, f"{shape}: rank {ours.rank_}"
    error = np.abs(ours.coef_.T - theirs.params.to_numpy()[1:]).max()
    assert error < 1e3 * np.finfo(dtype).eps, f"{shape}: differs by {error}"
    times = race(rivals, rounds)
    ratio = times["statsmodels"] / times["ours"]
    row = {"N, n, p": ", ".join(map(str, shape))}
    row |= {who: milliseconds(taken) for who, taken in times.items()}
    return row | {
        "ratio": f"{ratio:.2f}",
        "target": verdict(ratio, TARGET),
        "cold s": f"{cold:.1f}",
    }


def data_frames(dtype: np.dtype, rounds: int) -> None:
    rows = [_row(shape, dtype, rounds) for shape in SHAPES]
    print_table(f"SingularRegression.fit on {dtype} pandas frames, ms", rows)


TABLES = {"frames": data_frames}
