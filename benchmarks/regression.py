"""`fit`, the distributions and inference through every interface, on untuned shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from statsmodels.multivariate.manova import MANOVA

import jaxsingreg as jsr

from .cases import NO_GRAD, Case, run_cases
from .estimator import job
from .peers import finish, jax_lstsq

SIZES = {"small": (37, 4, 3), "large": (30_011, 43, 21)}
COVARIANCES = {"small": (23, 6), "large": (20_011, 90)}
STEP = 1e-3


def rows(rng: np.random.Generator, count: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    """Regressors, and responses in unequal units whose noise has half their rank."""
    rank = min(max(p // 2, 1), max(count - n - 1, 1))
    x, mixing = rng.normal(size=(count, n)), np.linalg.qr(rng.normal(size=(p, rank)))[0].T
    y = x @ rng.normal(size=(n, p)) / n**0.5 + rng.normal(size=(count, rank)) @ mixing
    return x, y * rng.uniform(0.5, 2, p)


def collinear(rng: np.random.Generator, count: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    x, y = rows(rng, count, n - 1, p)
    return np.column_stack([x, x[:, 0] - x[:, 1]]), y


def shares(rng: np.random.Generator, count: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    x, parts = rng.normal(size=(count, n)), rng.normal(size=(count, p - 1))
    return x, np.column_stack([parts, 1 - parts.sum(1)])


def gaussian(rng: np.random.Generator, count: int, p: int) -> tuple[np.ndarray, ...]:
    """A factor of half rank, and points on its support."""
    factor = np.linalg.qr(rng.normal(size=(p, p // 2)))[0] * rng.uniform(0.5, 2, p // 2)
    return factor, rng.normal(size=(count, p // 2)) @ factor.T


def with_cov(rng: np.random.Generator, count: int, p: int) -> tuple[np.ndarray, ...]:
    factor, z = gaussian(rng, count, p)
    return factor @ factor.T, z


def numpy_lstsq(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    # NumPy would judge float32 data by the cutoff of float64.
    return finish(np, np.linalg.lstsq(x, y, np.finfo(x.dtype).eps * max(x.shape))[0], x, y)


def _estimates(function: Any) -> Any:
    """Without the rank, which has no gradient."""
    return lambda x, y: (lambda coef, cov, _, nll: (coef, cov, nll))(*function(x, y))


def _with_intercept(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    fit = jsr.fit(x, y, intercept=True, weights=1 + x[:, 0] ** 2)
    return fit.coef, fit.cov


def _weighted_lstsq(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    weights = 1 + x[:, :1] ** 2
    root = jnp.sqrt(weights / weights.mean())
    coef, cov, rank, _ = jax_lstsq(
        root * jnp.column_stack([x, jnp.ones(len(x), x.dtype)]), root * y
    )
    return coef[:, :-1], cov * jnp.sign(rank).astype(x.dtype)


def _rounded(rng: np.random.Generator, *size: int) -> tuple[np.ndarray, ...]:
    x, y = rows(rng, *size)
    return x, np.round(y / STEP) * STEP


def _truncated(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    fit = jsr.fit(x, y, resolution=STEP)
    return fit.coef, fit.cov


def _truncated_lstsq(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    coef = jnp.linalg.lstsq(x, y)[0]
    residuals = y - x @ coef
    values, vectors = jnp.linalg.eigh(residuals.T @ residuals / len(x))
    return coef.T, vectors * jnp.where(values > 100 * STEP**2, values, 0)[None] @ vectors.T


def _streamed(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    first, second = (jsr.SufficientStats.from_data(x[i::2], y[i::2]) for i in range(2))
    fit = first.merge(second).fit()
    return fit.coef, fit.cov, fit.nll


def _streamed_qr(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    first = jnp.linalg.qr(jnp.hstack([x, y])[::2], mode="r")
    both = jnp.linalg.qr(jnp.vstack([first, jnp.hstack([x, y])[1::2]]), mode="r")
    share = len(both) / len(x)
    coef, cov, _, nll = jax_lstsq(*jnp.split(both * share**0.5, [x.shape[1]], axis=1))
    return coef, cov, nll / share


def _eigh_parts(cov: jax.Array) -> tuple[jax.Array, ...]:
    values, vectors = jnp.linalg.eigh(cov)
    kept = values > values[-1] * jnp.finfo(cov.dtype).eps ** 0.5
    return jnp.where(kept, values, 1), vectors, kept


def _eigh_log_prob(cov: jax.Array, z: jax.Array) -> jax.Array:
    values, vectors, kept = _eigh_parts(cov)
    squares = jnp.square(z @ vectors)
    inside = jnp.where(kept, jnp.log(2 * math.pi * values) + squares / values, 0).sum(1)
    return jnp.where(jnp.where(kept, 0, squares).sum(1) < 1e-6, -inside / 2, -jnp.inf)


def _eigh_logpdet(cov: jax.Array) -> jax.Array:
    values = jnp.linalg.eigvalsh(cov)
    return jnp.log(
        jnp.where(values > values[-1] * jnp.finfo(cov.dtype).eps ** 0.5, values, 1)
    ).sum()


def _scipy_log_prob(cov: np.ndarray, z: np.ndarray) -> np.ndarray:
    return scipy.stats.multivariate_normal(cov=cov, allow_singular=True).logpdf(z)


def _draws(factor: jax.Array, z: jax.Array) -> jax.Array:
    return jsr.SingularNormal.from_factor(0.0, factor).sample(jax.random.key(0), len(z))


def _plain_draws(factor: jax.Array, z: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (len(z), factor.shape[1]), z.dtype) @ factor.T


def _model(rng: np.random.Generator, count: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    cov, noise = with_cov(rng, count, p)
    x, coef = rng.normal(size=(count, n)), rng.normal(size=(p, n))
    return coef, cov, x, x @ coef.T + noise


def _matrix(rng: np.random.Generator, count: int, p: int) -> tuple[np.ndarray, ...]:
    left, right = gaussian(rng, 0, count)[0], gaussian(rng, 0, p)[0]
    return left @ left.T, right @ right.T, left @ rng.normal(size=(count // 2, p // 2)) @ right.T


def _eigh_matrix_log_prob(row_cov: jax.Array, col_cov: jax.Array, z: jax.Array) -> jax.Array:
    (a, left, rows_kept), (b, right, columns_kept) = map(_eigh_parts, (row_cov, col_cov))
    values, kept = jnp.outer(a, b), jnp.outer(rows_kept, columns_kept)
    squares = jnp.square(left.T @ z @ right)
    inside = jnp.where(kept, jnp.log(2 * math.pi * values) + squares / values, 0).sum()
    return jnp.where(jnp.where(kept, 0, squares).sum() < 1e-4, -inside / 2, -jnp.inf)


def _plain_stderr(x: jax.Array, y: jax.Array) -> jax.Array:
    inverse = jnp.linalg.pinv(x)
    squares = jnp.square(y - x @ (inverse @ y)).sum(0)
    return jnp.sqrt(jnp.outer(squares / (len(x) - x.shape[1]), jnp.square(inverse).sum(1)))


def _scipy_conf_int(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    inverse, dof = np.linalg.pinv(x), len(x) - x.shape[1]
    coef = inverse @ y
    variance = np.outer(np.square(y - x @ coef).sum(0) / dof, np.square(inverse).sum(1))
    return coef.T[..., None] + np.sqrt(variance)[..., None] * scipy.stats.t.ppf([0.025, 0.975], dof)


def _tests(x: jax.Array, y: jax.Array) -> jax.Array:
    slopes = np.eye(x.shape[1], dtype=x.dtype)[:2]
    test = jsr.linear_hypothesis(jsr.fit(x, y, intercept=True), slopes)
    return jnp.stack([each.pvalue for each in (test.wilks, test.pillai, test.hotelling, test.roy)])


def _manova(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    model = MANOVA(y[:, :-1].astype(float), np.column_stack([x, np.ones(len(x))]))
    result = model.mv_test([("slopes", np.eye(x.shape[1] + 1)[:2])])
    return result.results["slopes"]["stat"]["Pr > F"].to_numpy(float)


def _symmetry(p: int, n: int) -> np.ndarray:
    position = np.eye(p * n).reshape(p, n, -1)
    side = min(p, n, 8)
    return np.array([position[i, j] - position[j, i] for i in range(side) for j in range(i)])


def _restricted(x: jax.Array, y: jax.Array) -> jax.Array:
    p, n = y.shape[1], x.shape[1]
    restrictions = np.pad(_symmetry(p - 1, n), ((0, 0), (0, n))).astype(x.dtype)
    return jsr.fit_restricted(x, y, restrictions, intercept=True).coef[:-1]


def _iterated_gls(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """On cross-products, with the last equation dropped, until nothing moves."""
    x, y = x - x.mean(0), (y - y.mean(0))[:, :-1]
    restrictions, moments = _symmetry(y.shape[1], x.shape[1]), x.T @ x
    free = np.linalg.lstsq(x, y)[0].T
    squares, inverse = (y - x @ free.T).T @ (y - x @ free.T), np.linalg.pinv(moments)
    change, gap = np.zeros_like(free), restrictions @ free.ravel()
    for _ in range(1000):
        spread = (squares + change @ moments @ change.T) @ restrictions.reshape(-1, *free.shape)
        spread = (spread @ inverse).reshape(len(gap), -1)
        old = change
        change = (np.linalg.solve(spread @ restrictions.T, gap) @ spread).reshape(free.shape)
        if np.abs(change - old).max() <= np.finfo(x.dtype).eps ** 0.75 * np.abs(change).max():
            break
    return free - change


def _fit_case(name: str, arguments: Any, sizes: dict[str, tuple[int, ...]], **more: Any) -> Case:
    peers = {"lstsq": _estimates(jax_lstsq)}
    return Case(
        name, _estimates(job), arguments, sizes, peers, {"NumPy": _estimates(numpy_lstsq)}, **more
    )


CASES = [
    _fit_case("fit", rows, SIZES, wrt=(0, 1)),
    _fit_case("fit, collinear", collinear, SIZES, interfaces=NO_GRAD),
    _fit_case("fit, many responses", rows, {"p500": (1500, 20, 500)}),
    Case(
        "fit, wide",
        lambda x, y: jsr.fit(x, y).coef,
        rows,
        {"n2000": (50, 2000, 3)},
        {"lstsq": lambda x, y: jnp.linalg.lstsq(x, y)[0].T},
        {"NumPy": lambda x, y: np.linalg.lstsq(x, y)[0].T},
    ),
    Case("fit, weights", _with_intercept, rows, SIZES, {"lstsq": _weighted_lstsq}),
    Case("fit, resolution", _truncated, _rounded, SIZES, {"lstsq": _truncated_lstsq}),
    Case("SufficientStats", _streamed, rows, SIZES, {"QR": _streamed_qr}, interfaces=NO_GRAD),
    Case(
        "log_prob",
        lambda cov, z: jsr.SingularNormal(0.0, cov).log_prob(z),
        with_cov,
        COVARIANCES,
        {"eigh": _eigh_log_prob},
        {"SciPy": _scipy_log_prob},
        wrt=(1,),
    ),
    Case("sample", _draws, gaussian, COVARIANCES, {"factor": _plain_draws}),
    Case(
        "logpdet",
        jsr.logpdet,
        lambda rng, p: with_cov(rng, 0, p)[:1],
        {"small": (6,), "large": (300,)},
        {"eigvalsh": _eigh_logpdet},
    ),
    Case(
        "nll",
        jsr.nll,
        _model,
        SIZES,
        {"eigh": lambda coef, cov, x, y: -_eigh_log_prob(cov, y - x @ coef.T).sum()},
        {"SciPy": lambda coef, cov, x, y: -_scipy_log_prob(cov, y - x @ coef.T).sum()},
    ),
    Case(
        "matrix log_prob",
        lambda rows, columns, z: jsr.SingularMatrixNormal(0 * z, rows, columns).log_prob(z),
        _matrix,
        {"small": (7, 4), "large": (260, 110)},
        {"eigh": _eigh_matrix_log_prob},
        wrt=(2,),
    ),
    Case("stderr", lambda x, y: jsr.fit(x, y).stderr(), rows, SIZES, {"pinv": _plain_stderr}),
    Case(
        "conf_int",
        lambda x, y: jsr.fit(x, y).conf_int(),
        rows,
        SIZES,
        {},
        {"SciPy": _scipy_conf_int},
    ),
    Case("linear_hypothesis", _tests, shares, SIZES, {}, {"statsmodels": _manova}),
    Case("fit_restricted", _restricted, shares, SIZES, {}, {"NumPy": _iterated_gls}),
]


def regression(dtype: np.dtype, rounds: int) -> None:
    # SciPy takes a singular covariance that was rounded to float32 for an indefinite one.
    refused = () if dtype == np.float64 else ("log_prob", "nll")
    cases = [case._replace(host_peers={}) if case.name in refused else case for case in CASES]
    run_cases("Regression, distributions and inference", cases, dtype, rounds)


TABLES = {"regression": regression}
