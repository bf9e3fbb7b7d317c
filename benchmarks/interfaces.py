"""Descent, studies, identification and errors in variables, through every interface.

A peer is what a user would write instead. Like ours, it must survive a singular covariance
or collinear regressors, so it takes pseudo-inverses.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from statsmodels.tsa.api import VAR
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import jaxsingreg as jsr
from jaxsingreg import eiv, sysid

from .cases import NO_GRAD, Case, run_cases
from .eiv import cvxpy_bounds, tls_by_svd

Rng = np.random.Generator
LAGS = 3


def _sizes(small: tuple[int, ...], large: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return {"small": small, "large": large}


def _both(peer: Callable[..., Any]) -> dict[str, Any]:
    """`peer(xp, ...)` in both array libraries."""
    return {
        "peers": {"jax.numpy": functools.partial(peer, jnp)},
        "host_peers": {"NumPy": functools.partial(peer, np)},
    }


def _covariance(rng: Rng, n: int) -> np.ndarray:
    """Eigenvalues that are far enough apart for any cut between them."""
    axes = np.linalg.qr(rng.standard_normal((n, n)))[0]
    return axes * np.linspace(1, 9, n) @ axes.T


def _regression(rng: Rng, rows: int, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.standard_normal((rows, n))
    return x, x @ rng.standard_normal((n, p)) + 0.3 * rng.standard_normal((rows, p))


def _least_squares(xp: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """The coefficients, the covariance, and the likelihood per row."""
    coef = xp.linalg.lstsq(x, y)[0]
    residuals = y - x @ coef
    cov = residuals.T @ residuals / len(x)
    return coef.T, cov, xp.log(2 * np.pi * np.e * xp.linalg.eigvalsh(cov)).sum() / 2


def _summary(fit: jsr.Fit) -> tuple[Any, Any, Any]:
    return fit.coef, fit.cov, fit.nll / fit.nobs


# Descent and studies. Their sizes are N, n and p.


def _scipy_descent(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L-BFGS on the coefficients and a Cholesky factor of the precision, in float64."""
    n, p = x.shape[1], y.shape[1]

    def unpack(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coef, free = np.split(vector.reshape(n + p, p), [n])
        return coef, np.tril(free, -1) + np.diag(np.exp(np.diag(free)))

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        coef, factor = unpack(vector)
        residuals = y - x @ coef
        white = residuals @ factor / len(x)
        slope = residuals.T @ white
        slope = np.tril(slope, -1) + np.diag(np.diag(slope) * np.diag(factor) - 1)
        value = len(x) * np.square(white).sum() / 2 - np.log(np.diag(factor)).sum()
        return value, np.vstack([-x.T @ white @ factor.T, slope]).ravel()

    start = np.random.default_rng(0).standard_normal((n + p) * p) / (n + p) ** 0.5
    found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-14)
    coef, factor = unpack(found.x)
    return coef.T, np.linalg.inv(factor @ factor.T)


def _descend(x: Any, y: Any) -> tuple[Any, Any]:
    found = jsr.descend(x, y, jax.random.key(0))
    return found.coef, found.cov


def _scipy_verify(x: np.ndarray, y: np.ndarray) -> bool:
    pairs = zip(_scipy_descent(x, y), _least_squares(np, x, y), strict=False)
    return all(np.allclose(a, b, atol=1e-3) for a, b in pairs)


def _network(rng: Rng, rows: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    return rng.standard_normal((n, n)) / n**0.5, *_regression(rng, rows, n, p)


def _head_loss(weights: Any, x: Any, y: Any) -> Any:
    head = jsr.nn.RegressionHead(jax.tree_util.Partial(_layer, weights), intercept=False)
    return head.loss(x, y)


def _layer(weights: Any, x: Any) -> Any:
    return jnp.tanh(x @ weights)


def _truth(rng: Rng, rows: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    """The draws differ, so the noise is small enough for answers to be compared."""
    x, coef = rng.standard_normal((rows, n)), rng.standard_normal((p, n))
    return coef, 1e-8 * _covariance(rng, p), x


def _jax_draw(coef: Any, cov: Any, x: Any) -> Any:
    return jax.random.multivariate_normal(jax.random.key(0), x @ coef.T, cov[None], method="eigh")


def _numpy_draw(coef: Any, cov: Any, x: Any, rng: Rng = np.random.default_rng(0)) -> Any:  # noqa: B008
    return x @ coef.T + rng.multivariate_normal(0 * cov[0], cov, len(x), method="eigh")


def _fixed_design(coef: Any, cov: Any, x: Any) -> Any:
    return jsr.FixedDesign(x).sample_fit(jax.random.key(0), coef, cov).coef


ROWS = _sizes((45, 3, 2), (7000, 23, 11))
STUDIES = [
    Case(
        "descend",
        _descend,
        _regression,
        ROWS,
        host_peers={"SciPy": _scipy_descent},
        interfaces=NO_GRAD,
        batch=128,
    ),
    Case(
        "verify",
        lambda x, y: jsr.verify(x, y, jax.random.key(0)).ok,
        _regression,
        ROWS,
        host_peers={"SciPy": _scipy_verify},
        optional=("jit", "vmap"),
        interfaces=NO_GRAD,
        batch=128,
    ),
    Case(
        "RegressionHead.loss",
        _head_loss,
        _network,
        ROWS,
        {"jax.numpy": lambda weights, x, y: _least_squares(jnp, _layer(weights, x), y)[2]},
    ),
    Case(
        "simulate",
        lambda coef, cov, x: jsr.simulate(jax.random.key(0), x, coef, cov),
        _truth,
        ROWS,
        {"jax.random": _jax_draw},
        {"NumPy": _numpy_draw},
        tolerance=1 / 8,
    ),
    Case(
        "FixedDesign.sample_fit",
        _fixed_design,
        _truth,
        ROWS,
        {"jax.numpy": lambda *args: _least_squares(jnp, args[2], _jax_draw(*args))[0]},
        {"NumPy": lambda *args: _least_squares(np, args[2], _numpy_draw(*args))[0]},
        tolerance=1 / 8,
    ),
]


# Identification. The sizes are T, states and outputs, with one input and unit noise.


def _plant(rng: Rng, steps: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    a, b, c, y, u = map(rng.standard_normal, [(n, n), (n, 1), (p, n), (steps, p), (steps, 1)])
    return 0.9 * a / np.abs(np.linalg.eigvals(a)).max(), b, c, y, u


def _model(a: Any, b: Any, c: Any, noise: float = 1) -> sysid.StateSpace:
    return sysid.StateSpace.from_factor(a, b, c, 0, noise * np.eye(len(a) + len(c), dtype=a.dtype))


def _scan_simulate(a: Any, b: Any, c: Any, _y: Any, u: Any) -> Any:
    draws = jax.random.normal(jax.random.key(0), (len(u), len(a) + len(c)), a.dtype)
    return _run(a, u @ b.T + draws[:, : len(a)]) @ c.T + draws[:, len(a) :]


@jax.jit
def _run(a: Any, pushes: Any) -> Any:
    return jax.lax.scan(lambda x, push: (a @ x + push, x), 0 * pushes[0], pushes)[1]


@jax.jit
def _scan_filter(a: Any, b: Any, c: Any, y: Any, u: Any) -> tuple[Any, ...]:
    """The likelihood, the filtered states and their covariances, and the predictions."""
    eye = jnp.eye(len(a), dtype=a.dtype)

    def step(prior: Any, now: Any) -> tuple[Any, Any]:
        x, cov = prior
        output_cov = c @ cov @ c.T + jnp.eye(len(c), dtype=a.dtype)
        inverse, error = jnp.linalg.pinv(output_cov, hermitian=True), now[0] - c @ x
        gain = cov @ c.T @ inverse
        state, left = x + gain @ error, (eye - gain @ c) @ cov
        left = (left + left.T) / 2
        nll = (jnp.linalg.slogdet(2 * np.pi * output_cov)[1] + error @ inverse @ error) / 2
        return (a @ state + b @ now[1], a @ left @ a.T + eye), (nll, state, left, c @ x)

    nll, *rest = jax.lax.scan(step, (0 * eye[0], eye), (y, u))[1]
    return nll.sum(), *rest


def _statsmodels_filter(a: Any, b: Any, c: Any, y: Any, u: Any) -> tuple[Any, ...]:
    (p, n), eye = c.shape, np.eye(len(a))
    peer = KalmanFilter(p, n, design=c, obs_cov=np.eye(p), transition=a, selection=eye)
    peer.bind(y.astype(float))
    peer["state_cov"], peer["state_intercept"] = eye, b @ u.T
    peer.initialize_known(np.zeros(n), eye)
    found = peer.filter()
    return -found.llf, found.filtered_state.T, found.filtered_state_cov.T, found.forecasts.T


def _filter(a: Any, b: Any, c: Any, y: Any, u: Any) -> tuple[Any, ...]:
    found = _model(a, b, c).filter(y, u, x0_cov=1)
    return found.nll, found.states, found.state_cov


def _scipy_gain(a: Any, _b: Any, c: Any, *_: Any) -> np.ndarray:
    cov = scipy.linalg.solve_discrete_are(a.T, c.T, np.eye(len(a)), np.eye(len(c)))
    return np.linalg.solve(c @ cov @ c.T + np.eye(len(c)), c @ cov @ a.T).T


def _series(rng: Rng, steps: int, p: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    return rng.standard_normal((steps, p)), rng.standard_normal((steps, m))


def _lagged(xp: Any, series: Any, lags: int) -> Any:
    return xp.hstack([series[LAGS - k : len(series) - k] for k in range(1, lags + 1)])


def _arx(xp: Any, y: Any, u: Any) -> tuple[Any, ...]:
    return _least_squares(xp, xp.hstack([_lagged(xp, xp.hstack([y, u]), LAGS), u[LAGS:]]), y[LAGS:])


def _order_likelihoods(xp: Any, y: Any, _u: Any) -> Any:
    fits = [_least_squares(xp, _lagged(xp, y, k), y[LAGS:]) for k in range(1, LAGS + 1)]
    return xp.stack([fit[2] for fit in fits])


def _statsmodels_orders(y: np.ndarray, _u: np.ndarray) -> np.ndarray:
    aic, p = np.array(VAR(y).select_order(LAGS, trend="n").ics["aic"]), y.shape[1]
    penalty = 2 * p * p * np.arange(1, LAGS + 1) / (len(y) - LAGS)
    return (aic - penalty + p * np.log(2 * np.pi * np.e)) / 2


PLANTS = _sizes((70, 3, 2), (3000, 17, 5))
SERIES = _sizes((70, 2, 1), (9000, 7, 3))
SYSID = [
    Case(
        "StateSpace.simulate",
        lambda a, b, c, _, u: _model(a, b, c).simulate(jax.random.key(0), u)[1],
        _plant,
        PLANTS,
        {"lax.scan": _scan_simulate},
    ),
    Case(
        "StateSpace.filter",
        _filter,
        _plant,
        PLANTS,
        {"lax.scan": lambda *args: _scan_filter(*args)[:3]},
        {"statsmodels": lambda *args: _statsmodels_filter(*args)[:3]},
        batch=256,
    ),
    Case(
        "StateSpace.predict",
        lambda a, b, c, y, u: _model(a, b, c).predict(y, u, x0_cov=1),
        _plant,
        PLANTS,
        {"lax.scan": lambda *args: _scan_filter(*args)[3]},
        {"statsmodels": lambda *args: _statsmodels_filter(*args)[3]},
        optional=("vmap", "grad"),
        batch=256,
    ),
    Case(
        "StateSpace.to_innovations",
        lambda a, b, c, *_: _model(a, b, c).to_innovations().gain,
        _plant,
        PLANTS,
        host_peers={"SciPy": _scipy_gain},
        optional=("grad",),
        batch=256,
    ),
    Case(
        "fit_state_space",
        lambda x, u: _summary(sysid.fit_state_space(x, u).fit),
        _series,
        SERIES,
        optional=("jit", "vmap"),
        **_both(lambda xp, x, u: _least_squares(xp, xp.hstack([x, u])[:-1], x[1:])),
    ),
    Case(
        "fit_arx",
        lambda y, u: _summary(sysid.fit_arx(y, u, lags=LAGS).fit),
        _series,
        SERIES,
        **_both(_arx),
    ),
    Case(
        "select_lags",
        lambda y, _: sysid.select_lags(y, max_lags=LAGS).nll[1:] / (len(y) - LAGS),
        _series,
        SERIES,
        {"jax.numpy": functools.partial(_order_likelihoods, jnp)},
        {"NumPy": functools.partial(_order_likelihoods, np), "statsmodels": _statsmodels_orders},
    ),
]


# Errors in variables. The sizes of a scheme are the variables and the corank.


def _scheme_arguments(rng: Rng, n: int, corank: int) -> tuple[np.ndarray, ...]:
    return _covariance(rng, n), rng.standard_normal((corank, n)), rng.uniform(1, 1.1, n)


def _scheme(
    name: str, ours: Callable[..., Any], relations: Callable[..., Any], *optional: str
) -> Case:
    """Both take `cov`, `corank` rows and a diagonal weight. The peer also takes `xp`."""

    def job(*args: Any) -> tuple[Any, Any]:
        found = ours(*args)
        return found.noise, found.relations.T @ found.relations

    def peer(xp: Any, cov: Any, *others: Any) -> tuple[Any, Any]:
        cov = (cov + cov.T) / 2
        rows = relations(xp, cov, *others)
        moved = rows @ cov
        noise = moved.T @ xp.linalg.pinv(moved @ rows.T, hermitian=True) @ moved
        return noise, xp.linalg.pinv(rows) @ rows

    return Case(
        name, job, _scheme_arguments, _sizes((5, 2), (61, 17)), optional=optional, **_both(peer)
    )


def _regress(xp: Any, cov: Any, q: int) -> Any:
    coef = cov[:q, q:] @ xp.linalg.pinv(cov[q:, q:], hermitian=True)
    return xp.hstack([xp.eye(q, dtype=cov.dtype), -coef])


def _lowest(xp: Any, cov: Any, rows: Any, weight: Any) -> Any:
    root = xp.sqrt(weight)
    return xp.linalg.eigh(cov * xp.outer(root, root))[1].T[: len(rows)] * root[None]


def _frisch_bounds(cov: Any) -> tuple[Any, Any]:
    found = eiv.frisch(cov)
    return found.corank_lower, found.corank_upper


def _factor_model(rng: Rng, n: int) -> tuple[np.ndarray]:
    """One factor, which both solvers find."""
    loadings = rng.uniform(0.5, 2, n)
    return (np.outer(loadings, loadings) + np.diag(rng.uniform(0.5, 1, n)),)


_cvxpy_bounds = functools.cache(cvxpy_bounds)

EIV = [
    _scheme(
        "elementary",
        lambda cov, *_: eiv.elementary(cov, 0),
        lambda xp, cov, *_: _regress(xp, cov, 1),
        "jit",
        "vmap",
        "grad",
    ),
    _scheme(
        "ordinary",
        lambda cov, rows, _: eiv.ordinary(cov, range(len(rows))),
        lambda xp, cov, rows, _: _regress(xp, cov, len(rows)),
    ),
    _scheme(
        "kalman_gls",
        lambda cov, rows, _: eiv.kalman_gls(cov, rows),
        lambda _, __, rows, ___: rows,
        "vmap",
        "grad",
    ),
    _scheme(
        "principal",
        lambda cov, rows, _: eiv.principal(cov, len(rows)),
        lambda xp, cov, rows, _: xp.linalg.eigh(cov)[1].T[: len(rows)],
    ),
    _scheme(
        "weighted",
        lambda cov, rows, weight: eiv.weighted(cov, weight, len(rows)),
        _lowest,
        "vmap",
        "grad",
    ),
    Case(
        "covariance",
        eiv.covariance,
        lambda rng, *shape: (rng.standard_normal(shape),),
        _sizes((45, 5), (7000, 34)),
        **_both(lambda xp, data: xp.cov(data, rowvar=False, bias=True)),
    ),
    Case("tls", lambda x, y: eiv.tls(x, y).coef, _regression, ROWS, **_both(tls_by_svd)),
    Case(
        "frisch",
        _frisch_bounds,
        _factor_model,
        _sizes((6,), (27,)),
        host_peers={"cvxpy": lambda cov: _cvxpy_bounds(len(cov))(cov.astype(float))},
        interfaces=NO_GRAD,
        batch=256,
    ),
    Case(
        "corank_bound",
        lambda cov: eiv.corank_bound(cov, 4.1),
        lambda rng, n: (_covariance(rng, n),),
        _sizes((5,), (61,)),
        **_both(lambda xp, cov: (xp.linalg.eigvalsh(cov) <= 4.1).sum()),
        interfaces=NO_GRAD,
    ),
]


def interfaces(dtype: np.dtype, rounds: int) -> None:
    run_cases("every interface", [*STUDIES, *SYSID, *EIV], dtype, rounds)


TABLES = {"interfaces": interfaces}
