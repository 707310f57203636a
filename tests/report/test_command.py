import json
import subprocess
import sys

import hydra
import pytest
from PIL import Image

from rlbuffers.report.cli import main
from rlbuffers.report.scalars import read_scalars
from rlbuffers.training import train
from tests.report.conftest import RELEASED, write_run


def numbers(row):
    return [float(row[key]) for key in ("runs", "iqm", "low", "high")]


def test_a_sweep_gives_a_row_for_each_learning_rate(tmp_path, report):
    for rate, scores in {0.1: [0, 3, 9], 0.2: [-6, -3, -3]}.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path / f"{rate}/{seed}", seed, score, {"agent.learning_rate": rate})
    rows, printed = report()
    assert [row["group"] for row in rows] == ["agent.learning_rate=0.1", "agent.learning_rate=0.2"]
    assert list(map(numbers, rows)) == [[3, 4, 0, 9], [3, -4, -6, -3]]
    assert "agent.learning_rate=0.2 3 -4 -6 -3" in " ".join(printed.split())
    assert "has no curve: it has neither event files nor a metrics.csv" in printed
    Image.open(tmp_path / "out" / "curves.png").verify()


def test_a_real_run_is_read_and_one_seed_has_no_interval(tmp_path, report):
    overrides = ["total_steps=200", "log_every=50", "eval.final_episodes=1"]
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        config = hydra.compose("config", [*overrides, "trainer.accelerator=cpu"])
    result = train(config, tmp_path / "run")
    (row,), printed = report()
    assert (float(row["iqm"]), row["low"], row["high"]) == (result["eval_return"], "", "")
    assert [line for line in printed.splitlines() if line.startswith("Note")] == [
        "Note: all runs: one seed gives no interval.",
        f"Note: {tmp_path / 'run'} made no update, so its agent has learned nothing.",
    ]
    assert read_scalars(tmp_path / "run", 200).seconds.x.tolist() == [0, 52, 100, 152, 200]


def test_the_runs_of_the_first_release_are_reported(report):
    rows, _ = report(RELEASED)
    results = [json.loads(file.read_text()) for file in RELEASED.glob("*/result.json")]
    assert sorted(float(row["iqm"]) for row in rows) == sorted(r["eval_return"] for r in results)


@pytest.mark.parametrize(
    ("file", "spoil", "cause"),
    [
        ("result.json", None, "unfinished: it has no result.json"),
        ("result.json", lambda text: text[:20], "damaged: result.json cannot be read"),
        ("result.json", lambda text: "[]", "damaged: result.json has no eval_return"),
        ("result.json", lambda text: text.replace("99", "NaN"), "damaged: eval_return in"),
        ("config.yaml", None, "damaged: config.yaml cannot be read"),
        ("config.yaml", lambda text: text + "[", "damaged: config.yaml cannot be read"),
        ("config.yaml", lambda text: text + "a: ${b}", "damaged: config.yaml cannot be read"),
        ("config.yaml", lambda text: text.split("\nbuffer:")[0], "damaged: config.yaml has no"),
    ],
)
def test_a_bad_run_is_listed_and_left_out(tmp_path, report, file, spoil, cause):
    write_run(tmp_path / "good", 0, 5)
    path = write_run(tmp_path / "bad", 1, 99) / file
    path.write_text(spoil(path.read_text())) if spoil else path.unlink()
    (row,), printed = report()
    assert (row["runs"], row["iqm"]) == ("1", "5.0")
    assert f"Left out {tmp_path / 'bad'}, {cause}" in printed


def test_a_repeated_seed_counts_once(tmp_path, report):
    for name, seed, score in [("8", 0, 2), ("9", 1, 4), ("10", 1, 99)]:
        write_run(tmp_path / name, seed, score)
    (row,), printed = report()
    assert numbers(row) == [2, 3, 2, 4]
    assert f"Left out {tmp_path / '10'}, not independent: it repeats seed 1" in printed


def test_a_run_is_found_once_and_its_tools_configs_are_no_runs(tmp_path, report):
    run = write_run(tmp_path / "runs" / "a")
    for tool in (".hydra", "wandb/offline-run/files"):
        (run / tool).mkdir(parents=True)
        (run / tool / "config.yaml").touch()
    (tmp_path / "runs" / "latest").symlink_to(run)
    (row,), printed = report(tmp_path / "runs", run)
    assert row["runs"] == "1"
    assert "Left out" not in printed


def test_an_early_stop_and_mixed_devices_are_noted(tmp_path, report):
    write_run(tmp_path / "a", 0, device="cpu", env_steps=40)
    write_run(tmp_path / "b", 1, device="H100")
    _, printed = report()
    assert f"{tmp_path / 'a'} stopped at step 40 of 80" in printed
    assert "differ in device" in printed


def test_text_from_a_config_stays_text_in_the_csv_file(tmp_path, report):
    values = ["=1+1", "@SUM(A1)", "-x", 'a,"ö"', "\t=1", -3]
    for i, value in enumerate(values):
        write_run(tmp_path / str(i), settings={"env.kwargs.name": value})
    cells = [row["env.kwargs.name"] for row in report()[0]]
    assert cells == ["'=1+1", "'@SUM(A1)", "'-x", 'a,"ö"', r'"\t=1"', "-3"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("good typo --out out", "typo cannot be searched for runs: No such file"),
        ("good empty --out out", "empty holds no run"),
        ("unfinished --out out", "Every run is unfinished or damaged"),
        ("good --out good/result.json", "cannot be written to --out good/result.json"),
    ],
)
def test_a_mistake_gets_a_short_message(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "good")
    (tmp_path / "empty").mkdir()
    (tmp_path / "unfinished" / ".hydra").mkdir(parents=True)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(SystemExit, match="2"):
        main([str(RELEASED), "--out", str(tmp_path)])
    assert 'needs scipy, from the extra "report"' in capsys.readouterr().err


def test_the_module_runs_without_lightning(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rlbuffers.report", RELEASED / "sac"]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True, check=True)
    assert (tmp_path / "summary.csv").exists()
    assert "lightning" not in done.stderr
