"""The code in the README and the manual runs as printed."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import jaxsingreg as jsr

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


def run_as_user(blocks):
    """Run the blocks under JAX's defaults and render their figures. Returns their variables."""
    before, variables = jax.config.jax_enable_x64, {}
    jax.config.update("jax_enable_x64", False)
    plt.switch_backend("Agg")
    try:
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
            exec("\n".join(blocks), variables)
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
    finally:
        jax.config.update("jax_enable_x64", before)
        plt.close("all")
    return variables


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_as_user(BLOCK.findall(page.read_text("utf-8")))


def test_main_example():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "identities.py"], text=True
    )
    assert "X = +1 C +1 I +1 G" in printed
    assert "P = +1 C +1 I -1 Wp +1 G -1 T" in printed
    assert "rank recovered in 100,000" in printed


@pytest.mark.parametrize("name", ["nn", "sysid", "eiv", "estimator", "plot"])
def test_reference_has_a_page_for_each_module(name):
    page = (ROOT / "docs" / "api" / f"{name}.md").read_text("utf-8")
    assert f"::: {getattr(jsr, name).__name__}\n" in page
