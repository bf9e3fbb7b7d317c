"""Bring the README, the changelog and the notebooks into the manual, so that each stands once."""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE = ("README.md", "CHANGELOG.md", "notebooks/README.md", "notebooks/*.ipynb")
LINK = re.compile(r"(?<=\]\()[\w./-]+\.(?:md|ipynb)(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources = {f"docs/{page.src_uri}": page.content_string for page in files.documentation_pages()}
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        text = path.read_text("utf-8")
        name = path.relative_to(ROOT).as_posix()
        sources[name] = as_markdown(text) if path.suffix == ".ipynb" else text
    for source, text in sources.items():
        if page := files.get_file_from_path(page_of(source)):
            files.remove(page)
        files.append(File.generated(config, page_of(source), content=relinked(text, source)))
    return files


def page_of(source: str) -> str:
    """Where a file of the repository stands in the manual."""
    if source == "README.md":
        return "index.md"
    return source.removeprefix("docs/").replace(".ipynb", ".md")


def relinked(text: str, source: str) -> str:
    """Links are written for the repository, and here turned to the pages of the manual."""

    def turn(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        return posixpath.relpath(page_of(target), posixpath.dirname(page_of(source)) or ".")

    return LINK.sub(turn, text)


def as_markdown(notebook: str) -> str:
    """The cells of a notebook, with their stored text and pictures."""
    parts = []
    for cell in json.loads(notebook)["cells"]:
        source = "".join(cell["source"])
        parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
        for output in cell.get("outputs", []):
            data = output.get("data") or {"text/plain": output["text"]}
            if "image/png" in data:
                parts.append(f"![The plot drawn above](data:image/png;base64,{data['image/png']})")
            else:
                text = "".join(data["text/plain"]).rstrip()
                parts.append(f"```{{.text .output}}\n{text}\n```")
    return "\n\n".join(parts)
