import csv
import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlbuffers.report.cli import main

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "run_folders"
RETURN, SPEED = "charts/episodic_return", "charts/SPS"


def write_run(folder, seed=0, score=1.0, settings=None, **result):
    """A finished run of 80 steps, with a config of the first release, and without charts."""
    folder.mkdir(parents=True)
    config = OmegaConf.load(RELEASED / "dqn" / "config.yaml")
    for key, value in {
        "seed": seed,
        "total_steps": 80,
        "log_every": 40,
        **(settings or {}),
    }.items():
        OmegaConf.update(config, key, value, merge=False)
    OmegaConf.save(config, folder / "config.yaml")
    (folder / "result.json").write_text(
        json.dumps({"env_steps": 80, "eval_return": score} | result)
    )
    return folder


def write_events(folder, points, process=0, first_step=1):
    path = folder / f"events.out.tfevents.{1_700_000_000 + process}.host"
    events = [Event(step=first_step, session_log=SessionLog(status=SessionLog.START))]
    for tag, step, value in points:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        events.append(Event(step=step, summary=summary))
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


@pytest.fixture
def report(tmp_path, capsys):
    """Runs the command, and returns the rows of `summary.csv` and what was printed."""

    def run(*roots):
        main([*map(str, roots or [tmp_path]), "--out", str(tmp_path / "out")])
        with (tmp_path / "out" / "summary.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file)), capsys.readouterr().out

    return run
