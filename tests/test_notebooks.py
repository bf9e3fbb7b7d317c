"""The notebooks run, at a reduced size, and show what their text says."""

import json
import re

import numpy as np
import pytest

from .helpers import close
from .test_docs import ROOT, run_as_user

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def code_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("JAXSINGREG_QUICK", "1")

    def run(number):
        (path,) = ROOT.glob(f"notebooks/{number}-*.ipynb")
        return run_as_user("".join(cell["source"]) for cell in code_cells(path))

    return run


def test_why_fix_the_rank(run):
    seen = run(1)
    nll = seen["nll"]
    close(seen["fit"].nll, 2 + 2 * np.log(np.pi))
    close(nll(np.diag([0.5, 1e-12])) - nll(np.diag([0.5, 1])), 2 * np.log(1e-12))
    assert nll(np.outer(seen["turned"], seen["turned"])) == np.inf


def test_monte_carlo(run):
    seen = run(2)
    mean, sizes, errors = seen["mean"], seen["SIZES"], 4 / seen["REPLICATES"] ** 0.5
    assert (abs(mean["covered"] - 0.95) < errors * np.sqrt(0.95 * 0.05)).all()
    assert (mean["covered by normal"] < mean["covered"]).all()
    assert (abs(mean["variance"] - 1 + 3 / sizes) < errors * seen["draws"]["variance"].std(0)).all()
    close(mean["rank right"], 1.0 * (sizes >= 5))
    close(mean["ok"], 1.0 * (sizes >= 6))


def test_descent(run):
    seen = run(3)
    for runs in seen["runs"].values():
        assert runs.converged.all()
        close(runs.cov, np.broadcast_to(seen["fit"].cov, runs.cov.shape), 1e-6)
    assert seen["values"][-1] < seen["fit"].nll - 200
    assert seen["true_nll"] == np.inf


@pytest.mark.optimised
def test_conservation_law(run):
    seen = run(4)
    error, violation = seen["error"], seen["violation"]
    assert error["head", 400] < 0.5 * seen["NOISE"]
    assert error["head", 400] < error["usual", 400]
    assert violation["head", 400].max() < 1e-5 < 1e-3 < violation["usual", 400].max()
    close(seen["weights"], np.eye(seen["FEATURES"] + 3)[-3])


def test_identify_and_control(run):
    seen = run(5)
    assert seen["found"].fit.rank == 2
    close(seen["model"].A.sum(0), [1, 1, 0.9])
    assert 0.9 < seen["inside"].mean() < 0.99
    assert [round(spread, 2) for spread in seen["spread"].values()] == [0.15, 0.12]


def test_cost_shares(run):
    seen = run(6)
    assert "except in row 1958" in str(seen["printed"].summary())
    assert (seen["printed"].rank_, seen["model"].rank_, seen["ratio"].df) == (4, 3, 6)
    ours, naive, *dropped = (test.pvalue for test in seen["tests"].values())
    close(dropped, [ours] * 4, 0.01)
    assert naive > 2 * ours
    assert seen["ratio"].pvalue < 0.001


def test_errors_in_variables(run):
    seen = run(7)
    miss = {name: abs(slope - seen["coef"]).max() for name, slope in seen["slopes"].items()}
    assert miss["GLS"] < 0.05 < 0.2 < min(miss["OLS"], miss["TLS"])
    low, high = seen["found"].coef_bounds().T
    assert ((low < seen["coef"]) & (seen["coef"] < high)).all()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_come_from_one_clean_run(path):
    assert f"test_{path.stem[2:].replace('-', '_')}" in globals()
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(o["output_type"] == "error" or o.get("name") == "stderr" for o in outputs)
    assert not re.search(r"site-packages|\.py:\d", path.read_text("utf-8"))
    assert path.stat().st_size < 100_000
