"""Groups the runs that differ only by seed, and labels the groups by the settings that differ."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlbuffers.report.runs import Run

# These change neither what is learned nor what an evaluation estimates. Settings for speed, such
# as `capture`, are not among them, since the curves by seconds are there to compare those.
_IGNORED = {
    *("seed", "choices", "hydra", "resume", "evaluate"),
    *("logger", "log_every", "checkpoint", "rank_timeout", "buffer.directory"),
    *("actors.address", "actors.max_failures", "actors.timeout"),
    *("eval.video", "eval.num_envs", "eval.final_episodes"),
    *("trainer.logger", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
    *("trainer.enable_checkpointing", "trainer.profiler", "trainer.detect_anomaly"),
    # These act only through the settings that refer to them.
    *("agent_defaults", "env.total_steps", "env.compressible"),
}
# These matter only where an evaluation can end the run.
_PERIODIC_EVALUATION = {"eval.every", "eval.episodes"}
# Runs of earlier releases lack these keys, and behaved as these values do.
_SAME_AS_ABSENT = {
    "overlap_add": False,
    **{"actors.count": 0, "actors.sync_every": 100},
    **{"actors.chunk_steps": 32, "actors.chunks_ahead": 2},
    "network.contrast_init": False,
    "eval.epsilon": 0,
    "eval.env.kwargs": None,
    "eval.env.wrappers": None,
    "env.life_loss": False,
    "env.action_repeat": None,
    "network.normalize": False,
    "buffer.compress": False,
    **{f"buffer.{key}": None for key in ("writer", "finite", "on_bad_step", "missing_final")},
}
_MOST_SETTINGS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Group:
    label: str
    settings: dict[str, Any]  # all that differ between the groups
    is_label_complete: bool  # whether it names all of those
    runs: list[Run]  # one for each seed


def group_runs(runs: list[Run]) -> tuple[list[Group], list[tuple[Run, Run]]]:
    """The groups, and each run that repeats a seed of its group, with the run that it repeats."""
    by_settings, repeats = dict[str, dict[int, Run]](), []
    for run in runs:
        by_seed = by_settings.setdefault(_identity(_settings(run)), {})
        if (first := by_seed.setdefault(run.seed, run)) is not run:
            repeats.append((run, first))
    members = [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in by_settings.values()]

    settings = [_settings(group[0]) for group in members]
    keys = _differing(settings)
    choices = [_choices(group) for group in members]
    named = keys if len(keys) <= _MOST_SETTINGS_IN_A_LABEL else _telling_keys(settings, choices)
    groups = [
        Group(
            label=" ".join(_override(chosen | own, key) for key in named) or "all runs",
            settings={key: own.get(key, _SAME_AS_ABSENT.get(key)) for key in keys},
            is_label_complete=set(keys) <= set(named),
            runs=group,
        )
        for own, chosen, group in zip(settings, choices, members, strict=True)
    ]
    return groups, repeats


def as_text(value: Any) -> str:
    """A value on one line, much as a command would give it."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)


def _settings(run: Run) -> dict[str, Any]:
    can_stop = run.config.get("stop_at_return") is not None or run.config["trainer"].get(
        "callbacks"
    )
    ignored = _IGNORED if can_stop else _IGNORED | _PERIODIC_EVALUATION

    def flattened(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in node.items():
            key = prefix + name
            if key in ignored or (key in _SAME_AS_ABSENT and value == _SAME_AS_ABSENT[key]):
                continue
            if isinstance(value, dict):
                yield from flattened(value, f"{key}.")
            else:
                yield key, value

    return dict(flattened(_canonical(run.config), ""))


def _canonical(value: Any) -> Any:
    """`5e5` and `500000` are one setting."""
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _identity(value: Any) -> str:
    """Unlike `==`, this holds NaN equal to itself, and works as the key of a dict."""
    return json.dumps(value, sort_keys=True, default=repr)


def _choices(runs: list[Run]) -> dict[str, Any]:
    """The choices of config groups, such as `agent=sac`, that all these runs made."""
    first, *others = (c if isinstance(c := run.config.get("choices"), dict) else {} for run in runs)
    return {key: first[key] for key in first if all(o.get(key) == first[key] for o in others)}


def _kinds(rows: list[dict[str, Any]], keys: list[str]) -> int:
    """How many of the rows these keys tell apart."""
    return len({_identity({key: row[key] for key in keys if key in row}) for row in rows})


def _differing(rows: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if _kinds(rows, [key]) > 1]


def _telling_keys(settings: list[dict[str, Any]], choices: list[dict[str, Any]]) -> list[str]:
    """Just enough keys to tell the groups apart.

    Choices come first: two agents differ in dozens of settings, which `agent=sac` says in a word.
    """
    rows = [chosen | own for chosen, own in zip(choices, settings, strict=True)]
    shared = [key for key in _differing(choices) if all(key in row for row in choices)]
    keys = list[str]()
    for key in sorted(shared, key=lambda key: (key != "experiment", key)) + _differing(settings):
        if _kinds(rows, [*keys, key]) > _kinds(rows, keys):
            keys.append(key)
    return keys


def _override(settings: dict[str, Any], key: str) -> str:
    if key not in settings and key not in _SAME_AS_ABSENT:
        return f"~{as_text(key)}"  # Hydra's way to say that a key is absent
    return f"{as_text(key)}={as_text(settings.get(key, _SAME_AS_ABSENT.get(key)))}"
