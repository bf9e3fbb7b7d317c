"""The plots show the numbers of the results that they are given."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import spatial, stats

import jaxsingreg as jsr
from jaxsingreg import eiv, plot, sysid

from .helpers import close, member, system

mpl.use("Agg")

KEY = jax.random.key(0)
X, Y = system(0, 30, 3, 4, 2)
AWKWARD = ["_hidden", r"$\nomaths$", r"a \$ and $ and $"]


@pytest.fixture
def ax():
    """Axes that must still render, without a warning, once the test has drawn on them."""
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def descents():
    ys = np.stack([Y, 2 * Y, np.where(Y > 3, np.nan, Y)])
    run = jax.vmap(lambda y: jsr.descend(X, y, KEY, support="free", max_steps=100))
    return run(ys), jax.tree.map(lambda *a: np.stack(a), *(fit_of(y) for y in ys))


@pytest.fixture(scope="module")
def triangle():
    return eiv.frisch(4 * np.eye(3) - 1)


def fit_of(y, **options):
    return jsr.fit(X, jnp.asarray(y), **options)


def labelled(ax, label):
    return [artist for artist in ax.get_children() if artist.get_label() == label]


def points(ax, label):
    (line,) = labelled(ax, label)
    return line.get_xydata()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def rendered(ax):
    """The strings that reach the renderer as plain text."""
    ax.figure.draw_without_rendering()
    parsed = (text._preprocess_math(text.get_text()) for text in ax.figure.findobj(Text))
    return {string.strip() for string, is_math in parsed if not is_math}


def test_spectrum_sorts_directions_about_the_cutoff(ax):
    fit = fit_of(Y * [1, 1, 1, 0])
    assert plot.spectrum(fit, ax=ax) is ax
    close(points(ax, "kept"), [[1, fit.spectrum[0]], [2, fit.spectrum[1]]])
    close(points(ax, "dropped"), [[3, fit.spectrum[2]]])
    close(points(ax, "exactly zero"), [[4, 0]])
    assert list(labelled(ax, "cutoff")[0].get_ydata()) == [1, 1]
    assert ax.get_yscale() == "log"
    assert ax.get_ylim()[0] < fit.spectrum[2] < fit.spectrum[0] < ax.get_ylim()[1]
    assert ax.get_title() == "Noise of rank 2 in 4 responses"


def test_spectrum_follows_a_given_rank(ax):
    plot.spectrum(fit_of(Y, rank=1), ax=ax)
    assert len(points(ax, "kept")) == 1
    assert points(ax, "dropped")[0, 1] > 1


def test_spectrum_of_rank_zero(ax):
    plot.spectrum(fit_of(0 * Y), ax=ax)
    assert legend(ax) == ["exactly zero", "cutoff"]
    close(points(ax, "exactly zero")[:, 0], [1, 2, 3, 4])
    assert 0.01 < ax.get_ylim()[0] < 1 < ax.get_ylim()[1] < 100


def test_spectra_on_a_shared_axis_all_stay_in_view():
    left, right = Figure().subplots(1, 2, sharey=True)
    plot.spectrum(fit_of(Y), ax=left)
    plot.spectrum(fit_of(0 * Y), ax=right)
    assert left.get_ylim()[1] > points(left, "kept")[:, 1].max()


def test_spectrum_of_a_batch_counts_failures(ax):
    members = [fit_of(y) for y in (Y, Y * [1, 0, 0, 0], np.nan * Y, Y)]
    fits = jax.tree.map(lambda *a: np.stack(a).reshape(2, 2, *a[0].shape), *members)
    plot.spectrum(fits, ax=ax)
    close(points(ax, "kept")[:, 0].round(), [1, 2, 1, 1, 2])
    close(points(ax, "kept")[:, 1], fits.spectrum[fits.spectrum > 1])
    assert ax.get_title() == "Noise of rank 1 to 2 in 4 responses\n4 fits, 1 not finite"
    with pytest.raises(ValueError, match=r"fit\.check"):
        plot.spectrum(members[2])


def test_spectrum_of_an_identified_model(ax):
    found = sysid.fit_state_space(X[:, :2])
    close(points(plot.spectrum(found, ax=ax), "kept")[:, 1], found.fit.spectrum)


def test_descent_shows_the_gap_until_the_last_step(ax, descents):
    run, fit = member(descents, 0)
    assert plot.descent(run, fit, ax=ax) is ax
    gap = run.history.nll[: run.steps + 1] - fit.nll
    steps, distance = points(ax, "descent").T
    close(steps, np.arange(run.steps + 1))
    close(distance, np.abs(gap))
    assert 0 < distance[-1] < 1e-6 < distance[0]
    below = points(ax, "below the closed form")[:, 0].astype(int)
    assert (gap[below] < 0).all()
    assert set(below) >= set(np.flatnonzero(gap < -1e-5))


def test_descent_without_a_fit_ends_at_rounding(ax, descents):
    run = member(descents[0], 0)
    distance = points(plot.descent(run, ax=ax), "descent")[:, 1]
    close(distance[0], abs(run.history.nll[0] - run.nll))
    close(distance[-1], np.finfo(float).eps * abs(run.nll))


def test_descents_of_a_batch_share_a_colour_and_a_label(ax, descents):
    runs, fits = descents
    plot.descent(runs, fits, label="many", ax=ax)
    plot.descent(*member(descents, 0), label="one", ax=ax)
    lines = labelled(ax, "many (2 of 3)")
    close([line.get_ydata()[0] for line in lines], abs(runs.history.nll[:2, 0] - fits.nll[:2]))
    assert lines[0].get_color() == lines[1].get_color() != labelled(ax, "one")[0].get_color()
    assert sorted(legend(ax)) == ["below the closed form", "many (2 of 3)", "one"]


def test_descent_draws_part_of_a_large_batch(ax, descents):
    plot.descent(member(descents[0], np.zeros(1000, int)), ax=ax)
    assert len(labelled(ax, "descent (200 of 1,000)")) == 200


def test_descent_refuses_what_cannot_be_compared(descents):
    run, fit = member(descents, 0)
    with pytest.raises(ValueError, match="differ in rank"):
        plot.descent(run, eqx.tree_at(lambda fit: fit.rank, fit, fit.rank + 1))
    with pytest.raises(ValueError, match=r"batch of shape \(3,\)"):
        plot.descent(run, descents[1])
    with pytest.raises(ValueError, match="no finite descent"):
        plot.descent(*member(descents, 2))


def test_histogram_has_the_shape_of_the_density(ax):
    draws = stats.norm(3, 2).ppf(np.linspace(0, 1, 100_002)[1:-1])
    draws[-1] = 1e9
    assert plot.distribution(draws, 3, ax=ax) is ax
    tops, edges, base = ax.patches[0].get_data()
    mass = np.diff(stats.norm(3, 2).cdf(edges))
    close((tops - base) / (tops - base).max(), mass / mass.max(), 1e-3)
    close(mass.sum(), 0.998, 1e-4)
    close(points(ax, "mean"), [[draws.mean(), 0]])
    close(labelled(ax, "truth")[0].get_segments()[0][:, 0], [3, 3])


def test_every_entry_of_a_tree_has_a_row(ax):
    study = {
        "coef": np.array([[0.5, 1], [np.nan, 1 + 2e-16], [1.7, 1], [np.inf, 1]]),
        "lost": np.full(4, np.nan),
        "rank": jnp.array([0, 2, 2, 2]),
    }
    plot.distribution(study, {"coef": [0.9, 1], "lost": None, "rank": 2}, ax=ax)
    names = {tick.get_position()[1]: tick.get_text() for tick in ax.get_yticklabels()}
    assert names == {
        3: "coef[0]\n(2 not finite)",
        2: "coef[1]",
        1: "lost\n(4 not finite)",
        0: "rank",
    }
    np.testing.assert_allclose(points(ax, "mean"), [[1.1, 3], [1, 2], [np.nan, 1], [1.5, 0]])
    truths = np.array(labelled(ax, "truth")[0].get_segments())[:, 0]
    close(truths[:, 0], [0.9, 1, 2])
    close(truths[:, 1].round(), [3, 2, 0])
    _, constant, ranks = (patch.get_data() for patch in ax.patches)
    close(constant.edges, [1, 1])
    close(ranks.values / ranks.values.max(), [1 / 3, 0, 0, 0, 1])
    close(ranks.edges.reshape(3, 2).mean(1), [0, 1, 2])


def test_summary_is_a_bar_about_the_mean(ax):
    mean, std = np.array([1.0, 5]), np.array([0.5, 2])
    study = jsr.Summary({"a": mean}, {"a": std}, None, None, {"a": np.array([0, 7])})
    plot.distribution(study, 4, names=["first", "second"], ax=ax)
    close(labelled(ax, "± 1 std")[0].get_segments(), [[[0.5, 1], [1.5, 1]], [[3, 0], [7, 0]]])
    close(points(ax, "mean"), [[1, 1], [5, 0]])
    assert [t.get_text() for t in ax.get_yticklabels()] == ["first", "second\n(7 not finite)"]


def band(collection, times):
    vertices = np.vstack([path.vertices for path in collection.get_paths()])
    heights = [vertices[vertices[:, 0] == time, 1] for time in times]
    return [[column.min(), column.max()] for column in heights]


def test_prediction_band_is_the_normal_interval(ax):
    mean, record = np.arange(8.0).reshape(4, 2), np.array([[0, 1], [2, np.nan], [4, 6], [6, 7]])
    cov = np.arange(4)[:, None, None] * np.array([[1, 0.5], [0.5, 4]])
    assert plot.prediction((mean, cov), record, columns=1, level=0.9, ax=ax) is ax
    close(points(ax, "prediction"), np.c_[:4, mean[:, 1]])
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), record[:, 1])
    half = stats.norm.ppf(0.95) * 2 * np.sqrt(np.arange(4))
    close(band(ax.collections[0], range(4)), np.c_[mean[:, 1] - half, mean[:, 1] + half])
    assert legend(ax) == ["prediction", "record", "90% band"]
    assert ax.get_ylabel() == "y1"


def test_prediction_of_a_singular_normal_against_a_frame(ax):
    mean = np.arange(9.0).reshape(3, 3)
    record = pd.DataFrame(mean + 1, columns=["a", "b", "c"])
    predicted = jsr.SingularNormal.from_factor(mean, [[2.0], [1], [0]])
    time = pd.Series([30, 10, 20], name="year")
    plot.prediction(predicted, record, columns=["c", 0], time=time, ax=ax)
    close(points(ax, "c"), [[10, 5], [20, 8], [30, 2]])
    close(ax.lines[1].get_ydata(), [6, 9, 3])
    close(band(ax.collections[0], [10]), [[5, 5]])
    close(band(ax.collections[1], [10]), [stats.norm(3, 2).interval(0.95)])
    assert legend(ax) == ["c", "a", "record", "95% band"]
    assert ax.get_xlabel() == "year"


def test_prediction_over_dates_without_a_band(ax):
    days = pd.date_range("2020-01-01", periods=3)
    plot.prediction([1, 2, 3], pd.Series([1, 2, 4], name="flow"), time=days, ax=ax)
    close(points(ax, "prediction")[:, 0], mpl.dates.date2num(days))
    assert (legend(ax), ax.get_ylabel()) == (["prediction", "record"], "flow")


def elementary_regressions(cov, response, columns):
    relations = []
    for i in range(len(cov)):
        rest = np.arange(len(cov)) != i
        relations.append(np.insert(-np.linalg.solve(cov[rest][:, rest], cov[rest, i]), i, 1))
    return -np.array(relations)[:, columns] / np.array(relations)[:, [response]]


def test_simplex_is_the_hull_of_the_elementary_regressions(ax):
    root = np.random.default_rng(0).random((6, 6)) * [[1], [-1], [1], [1], [-1], [1]]
    cov = np.linalg.inv(root @ root.T + np.diag(np.arange(6)))
    result = eiv.frisch(cov)
    assert plot.simplex(result, response="b", columns=[4, "a"], names=list("abcdef"), ax=ax) is ax
    corners = elementary_regressions(cov, 1, [4, 0])
    close(points(ax, "all noise in this variable"), corners, 1e-10)
    close([text.xy for text in ax.texts], corners, 1e-10)
    hull, outline = corners[spatial.ConvexHull(corners).vertices], ax.patches[0].get_xy()[:-1]
    assert len(hull) < len(corners)
    close(outline, np.roll(hull, -hull[:, 0].argmin(), 0), 1e-10)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("coefficient of e", "coefficient of a")


def test_one_coefficient_gives_its_interval(ax, triangle):
    plot.simplex(triangle, columns=1, ax=ax)
    close(ax.patches[0].get_xy()[:-1], [[-2, 0], [-0.5, 0]])


def test_simplex_needs_one_result_that_passed_the_sign_test(triangle):
    with pytest.raises(ValueError, match=r"sign test failed.*2 relations"):
        plot.simplex(eiv.frisch(np.eye(3) + 1))
    with pytest.raises(ValueError, match="INVALID"):
        plot.simplex(eiv.frisch(jnp.full((3, 3), jnp.nan)))
    with pytest.raises(ValueError, match="is a batch"):
        plot.simplex(jax.tree.map(lambda a: np.stack([a, a]), triangle))
    for columns in ([0, 2], [1, 1], []):
        with pytest.raises(ValueError, match="other than the response"):
            plot.simplex(triangle, columns=columns)


@pytest.mark.parametrize("parse_math", [True, False])
def test_users_text_stays_text(descents, triangle, parse_math):
    table = pd.DataFrame(np.eye(3), columns=AWKWARD)
    with mpl.rc_context({"text.parse_math": parse_math}):
        first, second, third, fourth = (Figure().subplots() for _ in range(4))
        for label in AWKWARD:
            plot.descent(*member(descents, 0), label=label, ax=first)
        plot.distribution(dict(table.items()), ax=second)
        plot.prediction(table, table, ax=third).legend()
        plot.simplex(triangle, names=AWKWARD, ax=fourth)
        for axes in (first, second, third, fourth):
            assert rendered(axes) >= set(AWKWARD)
        assert f"coefficient of {AWKWARD[1]}" in rendered(fourth)


ROWS = np.ones((5, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.spectrum(ROWS), TypeError, "must be a Fit.*not ndarray"),
        (lambda: plot.descent(fit_of(Y)), TypeError, "must be a Descent.*not Fit"),
        (lambda: plot.simplex(np.eye(3)), TypeError, "must be a Frisch"),
        (lambda: plot.distribution(ROWS, ax=Figure()), TypeError, "one matplotlib Axes"),
        (lambda: plot.distribution(fit_of(Y)), ValueError, "same number of replicates"),
        (lambda: plot.distribution(None), ValueError, "same number of replicates"),
        (lambda: plot.distribution("coef"), TypeError, "not an array of numbers"),
        (lambda: plot.distribution(np.ones((2, 41))), ValueError, "41 entries"),
        (lambda: plot.distribution(ROWS, [1, 2, 3]), ValueError, r"one replicate has \(2,\)"),
        (lambda: plot.distribution({"a": ROWS}, {"b": 1}), ValueError, "study's structure"),
        (lambda: plot.distribution(ROWS, names="ab"), ValueError, "names has 1 entries"),
        (lambda: plot.prediction(ROWS[1:], ROWS), ValueError, r"record has \(5, 2\)"),
        (lambda: plot.prediction(fit_of(Y), ROWS), TypeError, "predicted"),
        (lambda: plot.prediction((ROWS, ROWS), ROWS), ValueError, r"must be \(5, 2, 2\)"),
        (lambda: plot.prediction((ROWS, -np.eye(2)), ROWS), ValueError, "negative variance"),
        (lambda: plot.prediction(ROWS, ROWS, level=95), ValueError, "between 0 and 1"),
        (lambda: plot.prediction(ROWS, ROWS, columns=2), ValueError, "no index or name"),
        (lambda: plot.prediction(ROWS, ROWS, columns=[]), ValueError, "columns is empty"),
        (lambda: plot.prediction(ROWS, ROWS, time=[1, 2]), ValueError, "time has shape"),
        (lambda: plot.prediction(ROWS, ROWS, time=list("abcde")), TypeError, "holds text"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(call, error, message):
    before = plt.get_fignums()
    with pytest.raises(error, match=message):
        call()
    assert plt.get_fignums() == before


def test_without_axes_each_call_opens_a_figure():
    first, second = plot.distribution(ROWS), plot.distribution(ROWS)
    assert first.figure is not second.figure is plt.gcf()
    plt.close("all")
