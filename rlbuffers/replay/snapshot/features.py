"""What a snapshot can hold beyond format 1. A file that uses any of it has format 2.

A new feature needs an entry here, a row in docs/resuming.md, and a fixture, which
tests/released/features.py writes. Files hold these names, so they must stay.
"""

from collections.abc import Callable

from rlbuffers.memory.nest import named_fields
from rlbuffers.replay.samplers import has_min_priority, normalizes_batch
from rlbuffers.replay.settings import Settings

FEATURES: dict[str, Callable[[Settings], bool]] = {
    "agents": lambda settings: settings.agents is not None,
    "by_episode": lambda settings: settings.by_episode,
    "discount": lambda settings: settings.schema.discount is not None,
    "own_sampler": lambda settings: settings.own_sampler is not None,
    "compress": lambda settings: any(leaf.field.compress for leaf in settings.schema.all_leaves),
    "finite": lambda settings: any(
        field.finite for _, field in named_fields(settings.schema.fields, "")
    ),
    "min_priority": lambda settings: has_min_priority(settings.priorities),
    "missing_final": lambda settings: settings.missing_final != "raise",
    "normalize_batch": lambda settings: normalizes_batch(settings.sampler),
    "on_bad_step": lambda settings: settings.on_bad_step != "raise",
}


def used_by(settings: Settings) -> list[str]:
    return sorted(name for name, is_used in FEATURES.items() if is_used(settings))


def format_version(settings: Settings) -> int:
    """The lowest that can hold the buffer, so that earlier releases read all that they can."""
    return 2 if used_by(settings) else 1


def require_known(names: list[str]) -> None:
    if unknown := [name for name in names if name not in FEATURES]:
        raise ValueError(
            f"it uses features that this release lacks: {', '.join(map(repr, unknown))}. "
            f"Upgrade rlbuffers"
        )
