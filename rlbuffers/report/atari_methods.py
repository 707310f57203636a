"""Groups the Atari runs that differ only by game and seed into methods."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlbuffers.report.atari_games import REFERENCES, game_of_rom, parse_id
from rlbuffers.report.atari_protocol import Protocol, evaluation_protocol, training_flaws
from rlbuffers.report.groups import Group, group_runs
from rlbuffers.report.runs import Run, UnusableRun
from rlbuffers.training.config.roles import as_text


@dataclass(frozen=True)
class Method:
    group: Group
    games: dict[str, list[Run]]  # in alphabetical order, with a run for each seed
    protocol: Protocol
    training_flaws: list[str]  # why its charted returns are not the scores of games

    @property
    def label(self) -> str:
        """Has a star if the scores cannot be compared with published ones."""
        return f"{self.group.label} *" if self.protocol.flaws else self.group.label


def find_methods(runs: list[Run]) -> tuple[list[Method], list[tuple[Run, str]]]:
    """Returns the methods, and the runs that are left out, each with the cause."""
    game_of = dict[Path, str]()
    usable = []
    left_out = []
    for run in runs:
        try:
            game_of[run.folder], without_game = _split_off_game(run)
        except UnusableRun as error:
            left_out.append((run, str(error)))
        else:
            usable.append(without_game)

    groups, repeats = group_runs(usable, lambda run: game_of[run.folder])
    for run, first in repeats:
        cause = f"not independent: it repeats the game, seed and settings of {first.folder}"
        left_out.append((run, cause))
    methods = []
    for group in groups:
        games = dict[str, list[Run]]()
        for run in group.runs:
            games.setdefault(game_of[run.folder], []).append(run)
        config = group.runs[0].config
        methods.append(Method(group, games, evaluation_protocol(config), training_flaws(config)))
    return methods, left_out


def _split_off_game(run: Run) -> tuple[str, Run]:
    """Returns the game, and the run with a config that does not name it.

    An id also stands for settings, such as sticky actions. They move to `env.kwargs`, so that runs
    are grouped by the emulator that they had, however their ids spell it.
    """
    env = run.config["env"]
    env_id = as_text(env.get("id"))
    if (parsed := parse_id(env_id)) is None:
        raise UnusableRun(f"as {env_id} is not an id of an Atari game")
    kwargs = parsed.kwargs | env.get("kwargs", {})
    game = game_of_rom(kwargs.pop("game")) if "game" in kwargs else parsed.game
    scored = run.config.get("eval", {}).get("env", {}).get("kwargs", {}).get("game")
    if scored and game_of_rom(scored) != game:
        raise UnusableRun(f"as it was trained on {game} and scored on {game_of_rom(scored)}")
    if game not in REFERENCES:
        raise UnusableRun(f"as {game} has no reference scores")
    return game, replace(run, config=run.config | {"env": env | {"id": "ALE", "kwargs": kwargs}})
