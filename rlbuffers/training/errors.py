"""The failures that the command reports in a few lines."""

import contextlib
from collections.abc import Iterator


class UsageError(ValueError):
    """The run cannot start as it was asked for. The message has the cause and the remedy."""


class RunFailed(RuntimeError):
    """Training cannot go on. No checkpoint was lost."""


@contextlib.contextmanager
def setting_up(*also: type[Exception]) -> Iterator[None]:
    """Before training, these errors mean that the config asks for something that cannot be."""
    errors: tuple[type[Exception], ...] = (ValueError, MemoryError, OSError, *also)
    try:
        yield
    except UsageError:
        raise
    except errors as error:
        raise UsageError(str(error)) from error
