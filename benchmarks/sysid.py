"""`jaxsingreg.sysid` beside statsmodels, which always computes in float64."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from statsmodels.tsa.api import VAR
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from jaxsingreg import sysid

from .timing import compiled, milliseconds, print_table, race, verdict

IDENTIFY_TARGET = 50
SELECT_TARGET = 10
FILTER_TARGET = 2


def _check(name: str, actual: Any, expected: Any, dtype: np.dtype) -> None:
    tolerance = np.finfo(dtype).eps ** 0.5 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def _row(
    name: str, ours: Any, peer: Callable[[], Any], target: float, rounds: int
) -> dict[str, str]:
    times = race({"ours": ours.run, "statsmodels": peer}, rounds)
    ratio = times["statsmodels"] / times["ours"]
    row = {"workload": name} | {who: milliseconds(t) for who, t in times.items()}
    row |= {"ratio": f"{ratio:.2f}", "target": verdict(ratio, target)}
    return row | {"compile s": f"{ours.compile_seconds:.1f}"}


def _autoregression(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`(..., T, p)` series with two lags."""
    y = np.moveaxis(np.random.default_rng(0).standard_normal(shape), -2, 0)
    for k in range(2, len(y)):
        y[k] += 0.5 * y[k - 1] - 0.3 * np.roll(y[k - 2], 1, -1)
    return np.ascontiguousarray(np.moveaxis(y, 0, -2), dtype)


def identify(dtype: np.dtype, rounds: int) -> None:
    rows = []
    for length, lags in ((11, 1), (50, 2)):
        y = _autoregression((10_000, length, 2), dtype)
        u = np.random.default_rng(1).standard_normal((10_000, length, 1)).astype(dtype)

        def job(y: jax.Array, u: jax.Array, lags: int = lags) -> tuple[Any, ...]:
            found = sysid.fit_arx(y, u, lags=lags)
            return found.fit.coef, found.fit.cov, found.fit.nll, found.model, found.ok

        # statsmodels lags only the outputs, so the inputs' lags are prepared for it.
        exog = np.concatenate([np.roll(u, k, 1) for k in range(lags + 1)], 2).astype(float)

        def loop(y: np.ndarray = y.astype(float), exog: np.ndarray = exog, lags: int = lags) -> Any:  # noqa: B008
            fits = (VAR(a, b).fit(lags, trend="n") for a, b in zip(y, exog, strict=True))
            return [(each.coefs[0], each.sigma_u_mle) for each in fits]

        ours = compiled(jax.vmap(job), *jax.device_put((y, u)))
        (coef, cov, *_), (first_lag, sigma) = ours.run(), zip(*loop(), strict=True)
        _check("coefficients", coef[:, :, :2], first_lag, dtype)
        _check("covariance", cov, sigma, dtype)
        rows.append(_row(f"T = {length}, {lags} lag(s)", ours, loop, IDENTIFY_TARGET, rounds))
    print_table(f"10,000 ARX fits of 2 outputs and 1 input, {dtype}, ms", rows)


def select(dtype: np.dtype, rounds: int) -> None:
    rows = []
    for outputs, most in ((3, 10), (5, 20)):
        y = _autoregression((20_000, outputs), dtype)
        ours = compiled(
            lambda y, most=most: sysid.select_lags(y, max_lags=most, intercept=True),
            jax.device_put(y),
        )
        wide = y.astype(float)

        def peer(y: np.ndarray = wide, most: int = most) -> Any:
            return VAR(y).select_order(most)

        found, expected = ours.run(), peer()
        assert found.lags == expected.bic
        bic = np.array(expected.ics["bic"])
        criterion = np.asarray(found.criterion, float) / (len(y) - most)
        _check("criterion", criterion - criterion[0], bic - bic[0], dtype)
        rows.append(_row(f"{outputs} outputs, {most} lags", ours, peer, SELECT_TARGET, rounds))
    print_table(f"select_lags on 20,000 samples, {dtype}, ms", rows)


def _filter_row(n: int, p: int, missing: float, dtype: np.dtype, rounds: int) -> dict[str, str]:
    rng = np.random.default_rng(n)
    a, c = rng.standard_normal((n, n)), rng.standard_normal((p, n))
    a *= 0.9 / np.abs(np.linalg.eigvals(a)).max()
    parts = (jax.device_put(each.astype(dtype)) for each in (a, c, np.eye(n + p)))
    model = sysid.StateSpace.from_factor(next(parts), None, next(parts), None, next(parts))
    y = np.array(model.simulate(jax.random.key(0), steps=100_000)[1])
    y[rng.random(y.shape) < missing] = np.nan

    ours = compiled(lambda model, y: model.filter(y, x0_cov=1), model, jax.device_put(y))
    peer = KalmanFilter(
        p, n, design=c, obs_cov=np.eye(p), transition=a, selection=np.eye(n), state_cov=np.eye(n)
    )
    peer.bind(y.astype(float))
    peer.initialize_known(np.zeros(n), np.eye(n))
    found, expected = ours.run(), peer.filter()
    _check("states", found.states, expected.filtered_state.T, dtype)
    _check("likelihood", found.nll, -expected.llf, dtype)
    name = f"{n} states, {p} outputs" + (f", {missing:.0%} missing" if missing else "")
    row = _row(name, ours, peer.filter, FILTER_TARGET, rounds)
    return row | {"working MB": f"{ours.working_bytes / 1e6:.0f}"}


def kalman(dtype: np.dtype, rounds: int) -> None:
    cases = ((2, 1, 0), (4, 2, 0), (12, 4, 0), (4, 2, 0.1), (12, 4, 0.1))
    rows = [_filter_row(*case, dtype, rounds) for case in cases]
    print_table(f"one filter pass over 100,000 samples, {dtype}, ms", rows)


TABLES = {"identify": identify, "select-lags": select, "filter": kalman}
