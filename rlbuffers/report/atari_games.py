"""The Atari games: their ids, and the scores of random and human play."""

import csv
import re
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

SOURCE = "DeepMind's DQN Zoo (github.com/google-deepmind/dqn_zoo, atari_data.py)"
# The limit on a game's length under which the reference scores were taken: half an hour.
REFERENCE_FRAMES = 108_000

# Earlier releases of ALE also have the ids with -ram and Deterministic.
_ID = re.compile(
    r"(?:(?P<module>[\w.]+):)?(?P<namespace>ALE/)?(?P<game>[A-Za-z0-9]+?)(?P<ram>-ram)?"
    r"(?P<variant>NoFrameskip|Deterministic)?(?:-v(?P<version>[045]))?"
)
_FRAMESKIPS = {None: [2, 5], "Deterministic": 4, "NoFrameskip": 1}


class Reference(NamedTuple):
    random: float
    human: float

    def normalized(self, score: ArrayLike) -> np.ndarray:
        """Returns percent: 0 for random play, and 100 for human play."""
        return 100 * (np.asarray(score) - self.random) / (self.human - self.random)


class AtariId(NamedTuple):
    game: str  # as in ALE/BattleZone-v5
    kwargs: dict[str, Any]  # the others that ALE registers with this id


def _read_references() -> dict[str, Reference]:
    text = resources.files("rlbuffers.report").joinpath("atari_reference.csv").read_text("utf-8")
    rows = csv.DictReader(line for line in text.splitlines() if not line.startswith("#"))
    return {row["game"]: Reference(float(row["random"]), float(row["human"])) for row in rows}


REFERENCES = _read_references()


def parse_id(env_id: str) -> AtariId | None:
    """Returns None unless the id is one of ALE's. A report does not need ALE to be installed."""
    if not (parts := _ID.fullmatch(env_id)):
        return None
    is_marked = parts["namespace"] or parts["variant"] == "NoFrameskip"
    # An id like my_games:Pong-v0 is the user's own.
    is_known = parts["module"] is None and parts["game"] in REFERENCES
    if not (is_marked or is_known or parts["module"] == "ale_py"):
        return None
    is_sticky = parts["namespace"] or parts["version"] == "0"
    kwargs = {
        "repeat_action_probability": 0.25 if is_sticky else 0.0,
        "frameskip": 4 if parts["namespace"] else _FRAMESKIPS[parts["variant"]],
        "full_action_space": False,
        "max_num_frames_per_episode": REFERENCE_FRAMES,
    }
    if parts["ram"]:
        kwargs["obs_type"] = "ram"
    return AtariId(parts["game"], kwargs)


def game_of_rom(rom: str) -> str:
    """Turns ALE's `game` argument, such as battle_zone, into the name in its ids."""
    return rom.title().replace("_", "")
