"""The failures that the command reports in a few lines."""


class UsageError(ValueError):
    """The run cannot start as it was asked for. The message has the cause and the remedy."""


class RunFailed(RuntimeError):
    """Training cannot go on. The checkpoints are as they were."""


def not_capturable(method: str) -> RunFailed:
    return RunFailed(
        f"{method} cannot be recorded as a CUDA graph. It must not wait for the GPU, as .item() "
        f"does. Run with capture=false, or set the agent's capturable to False."
    )
