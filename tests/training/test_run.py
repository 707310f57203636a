"""A `Run` on its own, and what a refused one leaves behind."""

import contextlib
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch

from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.run import Run


def trained(folder, steps, *overrides):
    settings = ["learning_starts=40", "batch_size=8", "log_every=40"]
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        given = hydra.compose("config", [*settings, f"total_steps={steps}", *overrides])
    with contextlib.ExitStack() as stack:
        run = Run(checked_config(resolved(given)), folder, torch.device("cpu"), stack)
        run.load()
        loaded = {name: value.clone() for name, value in run.agent.named_parameters()}
        run.start()
        while not run.finished:
            run.advance()
        run.save()
        assert len(run.buffer) == run.progress.env_steps == steps
        return run, loaded


def train_save_and_resume(folder):
    first, _ = trained(folder, 120)
    second, loaded = trained(folder, 200, "resume=auto")
    assert (first.progress.updates, second.progress.updates) == (19, 39)
    torch.testing.assert_close(loaded, dict(first.agent.named_parameters()), rtol=0, atol=0)
    assert second.interval.first_step == 160 and "losses/td_loss" in second.interval.charts
    assert not [name for name in sys.modules if name.startswith(("lightning", "pytorch_lightning"))]


def test_a_run_trains_saves_and_resumes_without_lightning(tmp_path):
    command = [sys.executable, "-m", "tests.training.test_run", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def files_of(folder):
    """Hydra writes its own before any job, and the lock is taken before any check."""
    paths = (path for path in folder.rglob("*") if not {".hydra", ".lock"} & set(path.parts))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_a_refused_prefill_leaves_no_file(command, tmp_path):
    code, output = command("prefill=/no/such/file", "logger=[tensorboard,csv]")
    assert (code, "prefill=/no/such/file" in output, files_of(tmp_path)) == (2, True, {})


def test_ranks_that_refuse_a_prefill_leave_no_file(tmp_path):
    from tests.training.test_ranks import start_nodes  # loads Lightning

    arguments = ["trainer.num_nodes=2", "prefill=/no/such/file", f"hydra.run.dir={tmp_path}"]
    outputs = [node.communicate(timeout=400)[0] for node in start_nodes(*arguments)]
    assert all("prefill=/no/such/file is neither" in output for output in outputs), outputs
    assert files_of(tmp_path) == {}


@pytest.mark.parametrize("override", ["network.hidden=[64,128]", "+buffer.store.obs=float16"])
def test_a_refused_resume_changes_no_file(command, tmp_path, override):
    command()
    (tmp_path / "checkpoints/.writing").mkdir()
    before = files_of(tmp_path)
    assert command(f"resume={tmp_path}", override, "total_steps=240")[0] == 2
    assert files_of(tmp_path) == before


if __name__ == "__main__":
    train_save_and_resume(Path(sys.argv[1]))
