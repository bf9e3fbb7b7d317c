"""The code in the README and the manual runs as printed."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {})
    finally:
        jax.config.update("jax_enable_x64", before)


def test_main_example():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "identities.py"], text=True
    )
    assert "X = +1 C +1 I +1 G" in printed
    assert "P = +1 C +1 I -1 Wp +1 G -1 T" in printed
    assert "rank recovered in 100,000" in printed
