"""Groups the runs that differ only by seed, and labels the groups by the settings that differ."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlbuffers.report.runs import Run
from rlbuffers.training.config.roles import Role, as_text, identity
from rlbuffers.training.config.schema import ROLES

# These matter only where an evaluation can end the run.
_PERIODIC_EVALUATION = {"eval.every", "eval.episodes"}
_MOST_SETTINGS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Group:
    label: str
    settings: dict[str, Any]  # all that differ between the groups
    is_label_complete: bool  # whether it names all of those
    runs: list[Run]  # one for each seed of each task


def group_runs(
    runs: list[Run], task_of: Callable[[Run], str] = lambda run: ""
) -> tuple[list[Group], list[tuple[Run, Run]]]:
    """The groups, and each run that repeats a seed of its group, with the run that it repeats.

    Where a group spans tasks, `task_of` tells them apart, and each may use the same seeds.
    """
    by_settings, repeats = dict[str, dict[tuple[str, int], Run]](), []
    for run in _with_data_told_apart(runs):
        by_seed = by_settings.setdefault(identity(_settings(run)), {})
        if (first := by_seed.setdefault((task_of(run), run.seed), run)) is not run:
            repeats.append((run, first))
    members = [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in by_settings.values()]

    settings = [_settings(group[0]) for group in members]
    keys = _differing(settings)
    choices = [_choices(group) for group in members]
    named = keys if len(keys) <= _MOST_SETTINGS_IN_A_LABEL else _telling_keys(settings, choices)
    groups = [
        Group(
            label=" ".join(_override(chosen | own, key) for key in named) or "all runs",
            settings={key: own.get(key, ROLES.absent.get(key)) for key in keys},
            is_label_complete=set(keys) <= set(named),
            runs=group,
        )
        for own, chosen, group in zip(settings, choices, members, strict=True)
    ]
    return groups, repeats


def _with_data_told_apart(runs: list[Run]) -> list[Run]:
    """Where runs took different steps from one path, it gets their checksum."""
    checksums = [run.result.get("data_checksums", {}) for run in runs]
    seen = defaultdict[tuple[str, str], set[str]](set)
    for run, own in zip(runs, checksums, strict=True):
        for key, checksum in own.items():
            seen[key, run.config[key]].add(checksum)
    named = (
        {k: f"{run.config[k]}#{own[k][:8]}" for k in own if len(seen[k, run.config[k]]) > 1}
        for run, own in zip(runs, checksums, strict=True)
    )
    return [replace(run, config=run.config | paths) for run, paths in zip(runs, named, strict=True)]


def _settings(run: Run) -> dict[str, Any]:
    """Returns the settings that split groups. Those for speed do, to be compared by seconds."""
    config = run.config
    can_stop = config.get("stop_at_return") is not None or config["trainer"].get("callbacks")
    settings = {
        key: value
        for key, (role, value) in ROLES.settings(config).items()
        if (role is not Role.WATCHING and key != "seed")
        or (can_stop and key in _PERIODIC_EVALUATION)
    }
    histories = dict[str, str]()
    for change in config.get("changes", []):
        history = histories.get(change["key"], as_text(change["was"]))
        histories[change["key"]] = f"{history}>{as_text(change['now'])}@{change['step']}"
    return settings | histories


def _choices(runs: list[Run]) -> dict[str, Any]:
    """The choices of config groups, such as `agent=sac`, that all these runs made."""
    first, *others = (c if isinstance(c := run.config.get("choices"), dict) else {} for run in runs)
    return {key: first[key] for key in first if all(o.get(key) == first[key] for o in others)}


def _kinds(rows: list[dict[str, Any]], keys: list[str]) -> int:
    """Counts the rows that these keys tell apart."""
    return len({identity({key: row[key] for key in keys if key in row}) for row in rows})


def _differing(rows: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if _kinds(rows, [key]) > 1]


def _telling_keys(settings: list[dict[str, Any]], choices: list[dict[str, Any]]) -> list[str]:
    """Picks just enough keys to tell the groups apart.

    Choices come first: two agents differ in dozens of settings, which `agent=sac` says in a word.
    Then comes `offline`, which changes what a step is.
    """
    rows = [chosen | own for chosen, own in zip(choices, settings, strict=True)]
    shared = [key for key in _differing(choices) if all(key in row for row in choices)]
    shared.sort(key=lambda key: (key != "experiment", key))
    keys = list[str]()
    for key in [*shared, "offline", *_differing(settings)]:
        if _kinds(rows, [*keys, key]) > _kinds(rows, keys):
            keys.append(key)
    return keys


def _override(settings: dict[str, Any], key: str) -> str:
    if key not in settings and key not in ROLES.absent:
        return f"~{as_text(key)}"  # Hydra's way to say that a key is absent
    return f"{as_text(key)}={as_text(settings.get(key, ROLES.absent.get(key)))}"
