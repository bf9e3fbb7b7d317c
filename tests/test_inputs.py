"""Data as users hold it, the host rule, and bad input."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsingreg as jsr

from .helpers import close, system, textbook

pytestmark = pytest.mark.usefixtures("x64_off")

X, Y = np.split(np.random.default_rng(0).integers(0, 50, (12, 4)), 2, axis=1)
X = X + np.array([0, 3_000_000_000])


@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.array,
        pd.DataFrame,
        lambda a: pd.DataFrame(a).astype({0: "Int64", 1: float}),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(object),
        lambda a: a.astype(np.longdouble),
        lambda a: a[::-1].repeat(2, 0)[::-2],
    ],
)
def test_host_data_get_float64_numpy_answers(hold):
    fit = jsr.fit(hold(X), hold(Y), intercept=True)
    coef, cov, nll = textbook(np.column_stack([X - X[0], np.ones(12)]), Y, 2)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(fit))
    close(fit.coef, coef[:, :2])
    close(fit.cov, cov)
    close(fit.nll, nll)
    residuals = fit.residuals(hold(X), hold(Y))
    close(residuals.T @ residuals / 12, cov, 1e-7)
    close(-fit.noise.log_prob(residuals).sum(), nll, 1e-7)
    assert not jax.config.jax_enable_x64


def test_host_rule_holds_inside_jit_and_for_keys():
    inside = jax.jit(lambda a: a * jsr.fit(X, Y, intercept=True).coef)(1.0)
    fit = jsr.fit(X, Y, intercept=True)
    close(inside, fit.coef, 1e-6)
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        assert fit.noise.sample(key).dtype == np.float64
    assert jax.jit(lambda k: fit.noise.sample(k))(key).dtype == np.float32
    assert isinstance(fit.predict(jnp.ones((3, 2))), jax.Array)


def test_float32_responses_keep_their_cutoff():
    y = np.column_stack([Y[:, 0] / 3, Y[:, 0] / 7]).astype("f4")
    fit = jsr.fit(X, y, intercept=True)
    assert (fit.rank, fit.x_rank, fit.cov.dtype) == (1, 3, np.float64)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32"])
def test_narrow_jax_arrays_become_float32(dtype):
    x, y = (jnp.asarray(a % 50, dtype) for a in (X, Y))
    fit = jsr.fit(x, y)
    assert fit.coef.dtype == np.float32
    close(fit.coef, textbook(X % 50, Y, 2)[0], 1e-5)


def test_results_print_and_pickle():
    fit = jsr.fit(X, Y, intercept=True).check()
    assert "rank=2" in repr(fit)
    assert "rank=2" in repr(fit.noise)
    assert pickle.loads(pickle.dumps(fit)).nll == fit.nll


def spoiled(array, value):
    array = array.astype(float)
    array[(7, 1)[: array.ndim]] = value
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": spoiled(X, np.inf)}, ValueError, "x holds inf at row 7, column 1"),
        ({"y": spoiled(Y, np.nan)}, ValueError, "y holds nan at row 7, column 1"),
        ({"y": np.ma.masked_invalid(spoiled(Y, np.nan))}, ValueError, "row 7, column 1"),
        ({"y": pd.DataFrame(spoiled(Y, np.nan)).astype("Int64")}, ValueError, "row 7, column 1"),
        ({"weights": spoiled(np.ones(12), -1)}, ValueError, "-1.0 at row 7"),
        ({"weights": np.ones(3)}, ValueError, r"must be \(12,\)"),
        ({"weights": np.zeros(12)}, ValueError, "all zero"),
        ({"x": X.T}, ValueError, "transposed"),
        ({"x": X[None]}, ValueError, "vmap"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "at least one row"),
        ({"x": np.broadcast_to(1, (12, 10**12))}, ValueError, "limit of 20000"),
        ({"x": X * 1j}, TypeError, "complex"),
        ({"x": X.astype(str)}, TypeError, "not an array of numbers"),
        ({"x": X.astype("datetime64[s]")}, TypeError, "not an array of numbers"),
        ({"x": [[1, 2], [3]]}, ValueError, "not an array of numbers"),
        ({"intercept": np.ones(2)}, TypeError, "True or False"),
        ({"rank": 3}, ValueError, "between 0 and 2"),
        ({"rank": 1.5}, TypeError, "integer"),
        ({"resolution": -1}, ValueError, "negative"),
        ({"resolution": [1, 2, 3]}, ValueError, r"scalar or \(2,\)"),
        ({"rtol": -1}, ValueError, "rtol"),
    ],
)
def test_bad_input_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        jsr.fit(**{"x": X, "y": Y} | change)


def test_import_sets_no_option_and_needs_no_extra():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxsingreg\n"
        "assert before.items() <= jax.config.values.items()\n"
        "assert not {'pandas', 'sklearn', 'matplotlib', 'control'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_fit_pickled_by_0_1_opens():
    x, y = system(0, 12, 2, 3, 2)
    fit = jsr.fit(x, y)
    state = dict(vars(pickle.loads(pickle.dumps(fit))))
    state["coef_null_space"] = state.pop("_null_space")
    del state["_sampling"]
    old = jsr.Fit.__new__(jsr.Fit)
    old.__setstate__(state)
    close(old.coef_null_space, np.zeros((2, 2)))
    close(old.predict(x), x @ np.linalg.lstsq(x, y)[0])
