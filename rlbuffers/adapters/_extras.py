"""Names the extra that a missing library comes with."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This adapter needs {error.name}, which comes with the extra "{extra}". '
            f'Install it in the checkout with: pip install ".[{extra}]"'
        ) from error
