"""Kills a run with SIGKILL at random moments, and resumes it: python -m benchmarks.kill_and_resume

The run saves so often that it is mostly saving. After each kill, every checkpoint must be whole,
its model and buffer must be from one moment, and no temporary files may have piled up.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from rlbuffers import ReplayBuffer
from rlbuffers.training import cli
from rlbuffers.training.checkpoints.folder import CheckpointFolder, buffer_file, read_model, step_of

SETTINGS = [
    *("resume=auto", "learning_starts=16", "batch_size=8", "buffer/sampler=prioritized"),
    *("checkpoint.every_steps=8", "log_every=8", "eval.every=64", "eval.episodes=1"),
    *("eval.final_episodes=1", "trainer.enable_progress_bar=false", "trainer.accelerator=cpu"),
]


def _train(folder: Path, steps: int) -> None:
    with open(folder / "output.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["train.py", *SETTINGS, f"total_steps={steps}", f"hydra.run.dir={folder}"]
    cli.main()


def kill_and_resume(folder: Path, kills: int, seed: int) -> dict[str, int]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rlbuffers.training.cli"])  # importing takes seconds
    checkpoints, moments = CheckpointFolder(folder), random.Random(seed)
    counts = {"resumed": 0, "killed while saving": 0}

    def newest() -> int:
        return max(map(step_of, checkpoints.newest_first("step")), default=0)

    for attempt in range(kills + 1):
        start, last = newest(), attempt == kills
        process = context.Process(target=_train, args=(folder, start + 64 if last else 10**9))
        process.start()
        while process.is_alive() and newest() <= start:
            time.sleep(0.01)
        if not last:
            time.sleep(moments.uniform(0, 0.5))
            process.kill()
        process.join()
        output = (folder / "output.txt").read_text()
        if process.exitcode != (0 if last else -9) or "Passing over" in output:
            raise AssertionError(f"Attempt {attempt} ended with {process.exitcode}:\n{output}")
        counts["resumed"] += f"step_{start:09d}" in output
        counts["killed while saving"] += any(checkpoints.path.glob(".*"))
        _check(checkpoints)
    if leftovers := [*checkpoints.path.rglob(".*"), *folder.glob(".*.partial")]:
        raise AssertionError(f"Temporary files are left: {leftovers}")
    return counts


def _check(checkpoints: CheckpointFolder) -> None:
    for folder in checkpoints.newest_first("step")[:2]:
        steps = read_model(folder)["rlbuffers"]["progress"]["env_steps"]
        added = ReplayBuffer.load(buffer_file(folder, 0), device="cpu").stats()["added"]
        if not steps == added == step_of(folder):
            raise AssertionError(f"{folder} has a model of step {steps} and a buffer of {added}.")
    if len(entries := list(checkpoints.path.iterdir())) > 8:
        raise AssertionError(f"Files are piling up: {entries}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(kill_and_resume(Path(folder), arguments.kills, arguments.seed))


if __name__ == "__main__":
    main()
