"""Run notebooks at full size and store their outputs: `python notebooks/refresh.py [FILE ...]`."""

import base64
import io
import sys
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def shrunk(png: str) -> str:
    """With a palette, a plot takes a third of the space."""
    picture, packed = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    picture.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(packed, "png")
    return base64.b64encode(packed.getvalue()).decode()


def refresh(path: Path) -> None:
    """Keep nothing that belongs to this machine or this run."""
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(path.parent), record_timing=False, coalesce_streams=True)
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = shrunk(output.data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(path)
