"""The failures that the command reports in a few lines."""


class UsageError(ValueError):
    """The run cannot start as it was asked for. The message has the cause and the remedy."""


class RunFailed(RuntimeError):
    """Training cannot go on. No checkpoint was lost."""
