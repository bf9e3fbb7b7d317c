"""Use an install that has no extras. Run it with `python -I`, so that the checkout is hidden."""

import re
import sys
from importlib import resources
from pathlib import Path

import jaxsingreg as jsr

assert Path(jsr.__file__).is_relative_to(sys.prefix), jsr.__file__
assert (resources.files(jsr) / "py.typed").is_file()

readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
variables = {}
exec(re.findall(r"^```python\n(.*?)^```", readme, re.M | re.S)[0], variables)
assert variables["fit"].rank == 2

for extra, use in {
    "control": lambda: jsr.sysid.StateSpace(0.5, 1, 1, 0, [[1, 0], [0, 1]]).to_control(),
    "estimator": lambda: jsr.estimator,
    "plot": lambda: jsr.plot,
}.items():
    message = "no error"
    try:
        use()
    except ImportError as error:
        message = str(error)
    assert f'pip install ".[{extra}]"' in message, f"without the {extra} extra: {message}"
