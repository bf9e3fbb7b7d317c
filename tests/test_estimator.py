"""The estimator as scikit-learn and data-frame users meet it."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxsingreg.estimator import SingularRegression

from .helpers import close, same_line


def shares(rows=60, seed=0):
    """Three regressors and four shares. The tests keep to this shape, which compiles once."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3))
    y = np.exp(0.2 * (x @ rng.standard_normal((3, 4)) + rng.standard_normal((rows, 4))))
    y /= y.sum(1, keepdims=True)
    return pd.DataFrame(x, columns=list("uvw")), pd.DataFrame(y, columns=list("abcd"))


def fit(x, y, sample_weight=None, **options):
    return SingularRegression(**options).fit(x, y, sample_weight)


def test_scikit_learn_checks():
    results = check_estimator(SingularRegression(), on_skip=None)
    skipped = {result["check_name"] for result in results if result["status"] != "passed"}
    assert len(results) > 50
    assert skipped <= {"check_array_api_input"}


def test_pipeline_and_cross_validation():
    x, y = shares(101)
    ours, theirs = (
        cross_val_score(
            make_pipeline(StandardScaler(), model).set_output(transform="pandas"), x, y.round(3)
        )
        for model in (SingularRegression(), LinearRegression())
    )
    close(ours, theirs)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_keep_their_names(frame):
    x, y = (frame(a.to_dict("list")) for a in shares())
    model = fit(x, y)
    assert list(model.feature_names_in_) == list("uvw")
    assert list(model.target_names_in_) == list("abcd")
    assert model.summary().relations == ["a + b + c + d = 1"]
    close(model.predict(x), LinearRegression().fit(x, y).predict(x))
    with pytest.raises(ValueError, match="same order"):
        model.predict(x[list("wvu")])
    model.fit(x.to_numpy(), pd.DataFrame(y.to_numpy()))
    assert not hasattr(model, "target_names_in_")
    assert model.summary().relations == ["y0 + y1 + y2 + y3 = 1"]


def test_a_series_is_one_named_response():
    x, y = shares()
    model, theirs = fit(x, y.a), LinearRegression().fit(x, y.a)
    assert (model.coef_.shape, model.predict(x).shape) == ((3,), (60,))
    assert list(model.target_names_in_) == ["a"]
    close(model.coef_, theirs.coef_)
    close(model.intercept_, theirs.intercept_)


@pytest.mark.parametrize("x64", [False, True])
def test_answers_are_float64(x64):
    x, y = shares()
    x.u = 1.7e9 + 60 * np.arange(60)
    with jax.enable_x64(x64):
        model = fit(x, y)
        single = fit(*(a.astype("float32") for a in shares()))
        stderr = model.fit_.stderr()
    theirs = sm.OLS(y.a, sm.add_constant(x - x.iloc[0])).fit()
    np.testing.assert_allclose(model.coef_[0], theirs.params[1:], 1e-10)
    np.testing.assert_allclose(stderr[0], theirs.bse[1:], 1e-10)
    rounded = (a.astype("float32").astype(float) for a in shares())
    close(single.coef_, LinearRegression().fit(*rounded).coef_)
    assert (single.rank_, single.cov_.dtype, type(single.cov_)) == (3, np.float64, np.ndarray)


def test_nullable_and_boolean_columns():
    x, y = shares()
    x = x.assign(u=x.u > 0, v=(10 * x.v).round().astype("Int64"), w=x.w.astype("Float64"))
    close(fit(x, y).coef_, LinearRegression().fit(x.astype(float), y).coef_)


def test_weights_count_rows():
    x, y = shares()
    y, weights = y.round(3), np.arange(60) % 3
    y[weights == 0] = np.pi
    weighted = fit(x, y, weights)
    repeated = fit(x.loc[x.index.repeat(weights)], y.loc[y.index.repeat(weights)])
    assert weighted.rank_ == repeated.rank_ == 3
    close(weighted.coef_, LinearRegression().fit(x, y, weights).coef_)
    close(weighted.fit_.stderr(), repeated.fit_.stderr())


def test_options():
    x, y = shares()
    y = y.round(3)
    assert fit(x, y, resolution=0).rank_ == 4
    assert fit(x, y, resolution=1e-3).rank_ == 3
    model = fit(x, y, resolution=0, rank=3)
    same_line(model.relations_[0], [1, 1, 1, 1], 1e-2)
    assert "Noise rank 3 of 4, as asked" in str(model.summary())


def test_no_intercept():
    x, y = shares()
    model = fit(x, y.assign(d=y.a + y.b - 2 * x.w), fit_intercept=False, resolution=None)
    close(model.coef_[:3], np.linalg.lstsq(x, y[list("abc")])[0].T)
    assert not model.intercept_.any()
    assert model.summary().relations == ["a + b = d + 2 w"]


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") or f"{module}.{name}" == (
            "jaxsingreg.estimator.SingularRegression"
        )
        return super().find_class(module, name)


def test_a_pickle_is_plain_and_holds_no_rows():
    x, y = shares(500)
    y = y.round(4).set_axis(pd.date_range("2000-01-01", periods=500))
    y.iloc[3, 0] += 0.1
    model = fit(x, y)
    stored = pickle.dumps(model)
    assert len(stored) < 4000
    loaded = PlainUnpickler(io.BytesIO(stored)).load()
    assert str(loaded.summary()) == str(model.summary())
    close(loaded.fit_.stderr(), model.fit_.stderr())
    close(loaded.predict(x), model.predict(x))
    assert pickle.loads(pickle.dumps(loaded.fit(*shares()))).fit_.nobs == 60


def test_stored_format_1_opens():
    """Every later release must pass this as it stands."""
    factor = np.diag([1, 2**0.5, 0, 0])
    factor[1:3, 2:] = np.outer([1.28**0.5, 0.72**0.5], [1, -1])
    stats = {"factor": factor, "shift": np.array([3.0, 4, 6]), "nobs": np.array(5.0)}
    stats |= {"rows_used": np.array(5, np.int32), "regressors": 1, "intercept": True}
    record = {"format": 1, "stats": stats | {"cutoffs": np.full(3, 2.0**-48)}, "steps": np.zeros(2)}
    record |= {"options": {"rank": None, "resolution": np.zeros(2), "rtol": None}}
    record |= {"names": ["t", "a", "b"], "doubt": "", "broken": []}
    state = {"fit_intercept": True, "resolution": "auto", "rank": None, "rtol": None}
    state |= {"coef_": np.array([[0.8], [-0.8]]), "intercept_": np.array([1.6, 8.4])}
    model = SingularRegression.__new__(SingularRegression)
    model.__setstate__(state | {"n_features_in_": 1, "_record": record})
    close(model.predict([[2.0]]), [[3.2, 6.8]])
    ols = sm.OLS([2, 4, 3, 6, 5], sm.add_constant([1, 2, 3, 4, 5])).fit()
    close(model.fit_.stderr()[0, 0], ols.bse[1])
    assert model.summary().relations == ["a + b = 10"]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_text_and_missing_values_are_named(frame):
    good = frame({"u": [1.0, 2, 3]})
    with pytest.raises(ValueError, match=r"X has columns that are not numbers: 'town'"):
        fit(frame({"u": [1, 2, 3], "town": ["1", "2", "3"]}), good)
    with pytest.raises(ValueError, match=r"y has missing.* 'b' \(row 1 and 1 more\), column 'c'"):
        fit(good, frame({"a": [1, 2, 3], "b": [1, None, None], "c": [np.inf, 0.0, 0.0]}))


def test_masked_and_lazy_data_are_refused():
    x, y = shares()
    with pytest.raises(ValueError, match="X has missing"):
        fit(np.ma.masked_greater(x.to_numpy(), 1), y)
    with pytest.raises(TypeError, match="y is a lazy frame"):
        fit(x, pl.LazyFrame(y.to_dict("list")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": "guess"}, 'must be "auto"'),
        ({"resolution": [1, 2]}, r"must be a scalar or \(4,\)"),
        ({"rank": 5}, "between 0 and 4"),
        ({"rtol": 2}, r"must lie in \[0, 1\)"),
        ({"sample_weight": -np.ones(60)}, "not negative"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(*shares(), **options)


def test_results_need_a_fit():
    with pytest.raises(NotFittedError):
        SingularRegression().summary()
