import json
import os
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
from absl import logging as absl_logging
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlbuffers.training import train

# dm-control logs through absl, which would close pytest's stream when Hydra sets up logging.
absl_logging.get_absl_handler().python_handler.stream = sys.__stderr__

ROOT = Path(__file__).parents[2]
SHORT = [
    *("total_steps=200", "learning_starts=40", "log_every=40", "batch_size=8"),
    *("eval.every=80", "eval.episodes=1", "eval.final_episodes=2", "buffer.capacity=1000"),
    *("trainer.enable_progress_bar=false", "trainer.accelerator=cpu"),
]


def compose(*overrides):
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        return hydra.compose("config", [*SHORT, *overrides])


def start(*arguments, launcher=(), **environment):
    """`python train.py` as a process, with short settings unless it opens a run."""
    opens = any(a.startswith(("resume=/", "evaluate=")) for a in arguments)
    command = [sys.executable, *launcher, "train.py", *([] if opens else SHORT), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def charts(folder):
    """Each tag's (step, value) pairs, as TensorBoard shows them."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
        if not tag.startswith("_hparams_")
    }


def steps_of(folder, tag):
    return [step for step, _ in charts(folder)[tag]]


def checkpoints(folder, kind="step"):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob(f"{kind}_*"))


@pytest.fixture
def run(tmp_path):
    """Trains in this process, in the folder `tmp_path`."""
    return lambda *overrides: train(compose(*overrides), tmp_path)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """The command line in this process. Returns its exit code and all that it printed."""
    from rlbuffers.training.cli import main

    def call(*arguments):
        opens = any(a.startswith(("resume=/", "evaluate=")) for a in arguments)
        short = [] if opens else [*SHORT, f"hydra.run.dir={tmp_path}"]
        flags = [a for a in arguments if a.startswith("-")]
        overrides = [a for a in arguments if a not in flags]
        monkeypatch.setattr(sys, "argv", ["train.py", *flags, *short, *overrides])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return call
