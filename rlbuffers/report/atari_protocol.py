"""Reads from a run's config how its Atari games were played, and what a return there means."""

from dataclasses import dataclass
from typing import Any

from rlbuffers.report.atari_games import REFERENCE_FRAMES
from rlbuffers.training.config.roles import as_text

Node = dict[str, Any]

# These tables go by the name of a wrapper's class, in Gymnasium, Stable-Baselines3 and CleanRL.
# The argument that says how many frames a wrapper makes one step of. Each has the default 4.
_SKIP_ARGUMENTS = {
    "AtariPreprocessing": "frame_skip",
    "AtariWrapper": "frame_skip",
    "MaxAndSkipEnv": "skip",
    "MaxAndSkipObservation": "skip",
}
_REWARD_WRAPPERS = {"ClipReward", "ClipRewardEnv", "NormalizeReward", "TransformReward"}


@dataclass(frozen=True)
class Protocol:
    """The final evaluation's rules."""

    sticky: float  # the probability that an action is repeated
    frames: int | None  # after which a game is cut off
    flaws: tuple[str, ...]  # why its scores cannot be compared with published ones


def evaluation_protocol(config: Node) -> Protocol:
    """`config` has in `env.kwargs` also those that its id stands for."""
    env = config["env"]
    evaluation = config.get("eval", {})
    own_kwargs = evaluation.get("env", {}).get("kwargs", {})
    own_wrappers = evaluation.get("env", {}).get("wrappers")
    # An evaluation undoes what `env` does to lives and rewards, so only `eval.env` can shape it.
    flaws = _shaping("eval.env", own_kwargs, own_wrappers or [])

    kwargs = env["kwargs"] | own_kwargs
    if env.get("vectorization") == "native":
        kwargs["frameskip"] = own_kwargs.get(
            "frameskip", env.get("action_repeat") or kwargs["frameskip"]
        )
    limits = _frame_limits(config, kwargs, own_wrappers)
    setting = min(limits, key=limits.__getitem__, default=None)
    frames = limits[setting] if setting else None
    if frames != REFERENCE_FRAMES:
        length = f"are cut off at {frames:,} frames ({setting})" if frames else "have no limit"
        flaws.append(f"games {length}, where the reference has {REFERENCE_FRAMES:,} frames")
    for key in ("mode", "difficulty"):
        if kwargs.get(key):
            flaws.append(f"games are played with {key}={as_text(kwargs[key])}")

    sticky = kwargs["repeat_action_probability"]
    return Protocol(sticky, frames, tuple(flaws))


def training_flaws(config: Node) -> list[str]:
    """Says why the returns of training episodes are not the scores of whole games."""
    if config.get("offline"):
        return ["no game is played (offline)"]
    env = config["env"]
    defaults = {"reward_clipping": env.get("vectorization") == "native"}
    return _shaping("env", defaults | env["kwargs"], env.get("wrappers", []))


def _shaping(path: str, kwargs: Node, wrappers: list[Node]) -> list[str]:
    flaws = []
    if kwargs.get("episodic_life"):
        flaws.append(f"a lost life ends an episode ({path}.kwargs.episodic_life)")
    if kwargs.get("reward_clipping"):
        flaws.append(f"rewards are clipped ({path}.kwargs.reward_clipping)")
    for wrapper in wrappers:
        name = _class_name(wrapper)
        does_both = name == "AtariWrapper"  # unless its arguments say otherwise
        if name == "EpisodicLifeEnv" or wrapper.get("terminal_on_life_loss", does_both):
            flaws.append(f"a lost life ends an episode ({name} in {path}.wrappers)")
        if name in _REWARD_WRAPPERS or wrapper.get("clip_reward", does_both):
            flaws.append(f"rewards are clipped or scaled ({name} in {path}.wrappers)")
    return flaws


def _frame_limits(config: Node, kwargs: Node, own_wrappers: list[Node] | None) -> dict[str, int]:
    """Returns each limit on an evaluation's games in frames, by the setting that makes it."""
    env = config["env"]
    skip = kwargs["frameskip"]
    if isinstance(skip, list):  # ALE draws each step's from this range, without its end
        skip = (skip[0] + skip[1] - 1) / 2
    limits = {
        "ALE's max_num_frames_per_episode": kwargs["max_num_frames_per_episode"] or 0,
        "Gymnasium's max_episode_steps": skip * (kwargs.get("max_episode_steps") or 0),
    }
    for wrapper in env.get("wrappers", []) if own_wrappers is None else own_wrappers:
        name = _class_name(wrapper)
        if name in _SKIP_ARGUMENTS:
            skip *= wrapper.get(_SKIP_ARGUMENTS[name], 4)
        if name == "TimeLimit":
            limits["the wrapper TimeLimit"] = skip * wrapper.get("max_episode_steps", 0)
    if env.get("vectorization") != "native":
        skip *= env.get("action_repeat") or 1
    limits["eval.max_episode_steps"] = skip * config.get("eval", {}).get("max_episode_steps", 0)
    return {setting: round(frames) for setting, frames in limits.items() if frames > 0}


def _class_name(wrapper: Node) -> str:
    return str(wrapper.get("_target_")).rpartition(".")[2]
