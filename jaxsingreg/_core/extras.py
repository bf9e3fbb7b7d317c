"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in this block into an error that names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this part of jaxsingreg needs the package {error.name!r}. In a clone of "
            f'jaxsingreg, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
