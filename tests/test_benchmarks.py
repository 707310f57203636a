"""The suite's checks and verdicts. No test here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import recorded_data, training
from benchmarks.harness import charts, report, targets, workloads
from benchmarks.harness.timing import Figure


def record(kind, figures, **more):
    figures = {name: Figure(time, 0) for name, time in figures.items()}
    about = {"name": "Atari", "batch": 32, "machine": "test"}
    return about | {"kind": kind, "figures": figures} | more


def pinned(nbytes, ours, floor):
    figures = {"SB3": 900, "cpprb": 600, "pinned": ours, "bare gather": floor, "copy": 40}
    figures |= {"pinned, captured": 50, "bare gather, captured": 10}
    return record("pinned", figures, bytes=nbytes)


def pong(seed, seconds):
    run = {"name": "pong_dqn", "seed": seed, "seconds to the goal": seconds, "eval_return": 20}
    return record("learning", {}, **run, env_steps=20, last_quarter=1, curve=[(10, 0), (20, 1)])


@pytest.mark.parametrize(
    ("nbytes", "ours", "floor", "verdict"),
    [(1e6, 100, 10, "holds"), (5e6, 100, 10, "misses"), (5e6, 100, 70, "floor")],
)
def test_a_cell_is_judged_against_the_fastest_peer_and_the_floor(nbytes, ours, floor, verdict):
    cell = targets.cells(pinned(nbytes, ours, floor))["gain"]
    assert cell.value == 6
    assert (cell.holds, cell.at_floor) == (verdict != "misses", verdict == "floor")


def test_a_pong_run_that_falls_short_counts_as_endless():
    cells = targets.all_cells([pong(0, float("inf")), pong(1, 20), pong(2, 30)])
    assert [(cell.value, cell.holds) for cell in cells] == [(30, True), (float("inf"), False)]


def test_the_atari_5_score_waits_for_all_five_games():
    published = {"BattleZone": 41_513, "DoubleDunk": -21.0, "NameThisGame": 18_941}
    published |= {"Phoenix": 31_085, "Qbert": 6_563}
    runs = [record("learning", {}, name=game, eval_return=x) for game, x in published.items()]
    assert targets.all_cells(runs[1:]) == []
    assert [round(cell.value) for cell in targets.all_cells(runs)] == [103]


def test_scores_are_charted_against_minutes_beside_the_published_run(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(charts.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    run = {"name": "cheetah_drqv2", "curve": [(10, 0)], "evaluations": [(10, 30, 5), (20, 90, 7)]}
    charts.draw([record("learning", {}, **run)], tmp_path)
    lines = {line.get_label(): line.get_xydata().tolist() for line in figures[-1].axes[0].lines}
    assert lines == {"rlbuffers, each seed": [[0.5, 5], [1.5, 7]], "published": [[83, 603]]}


def test_a_learning_run_prints_its_curve_and_can_end_by_the_clock(capfd, monkeypatch):
    monkeypatch.setattr(training, "isolated", lambda function, *given: function(*given))
    short = ["total_steps=1e9", "log_every=200", "eval.every=null", "eval.final_episodes=1"]
    short += ["trainer.accelerator=cpu"]
    (run,) = training.learning("cartpole_dqn", [3], *short, seconds=1e-6, name="short")
    assert (run["name"], run["seed"], run["env_steps"]) == ("short", 3, 200)
    assert run["evaluations"] == [
        (200, run["seconds of training"], pytest.approx(run["eval_return"]))
    ]
    assert " s, step 200, training return " in capfd.readouterr().out


def test_the_parts_on_recorded_episodes_compare_what_they_learn(monkeypatch):
    short = "experiment=pendulum_td3 total_steps=3 eval.final_episodes=1 trainer.accelerator=cpu"
    for name in ("_CHEETAH_POLICY", "_REACH_POLICY", "_UNTIL_SOLVED"):
        monkeypatch.setattr(recorded_data, name, short)
    for name in ("_CHEETAH_EPISODES", "_REACH_EPISODES"):
        monkeypatch.setattr(recorded_data, name, 1)
    monkeypatch.setattr(recorded_data, "_TD3_BC", f"{short} offline=true")
    monkeypatch.setattr(recorded_data, "isolated", lambda function, *given: function(*given))
    records = [*recorded_data.offline([4]), *recorded_data.demonstrations([5])]
    data, learned, percent = (figure.median for figure in records[0]["figures"].values())
    assert percent == pytest.approx(100 * learned / data)
    text = report.markdown([each | {"machine": "test"} for each in records])
    assert "| FetchReach | 5 | 3 ±0 | 3 ±0 | 3 ±0 | 100% (**misses**) |" in text


def test_evaluations_do_not_count_as_training():
    logged = {
        "eval/return": [(100, 5), (300, 9)],
        "charts/SPS": [(100, 50), (200, 10), (300, 50)],
        "time/other_us": [(100, 1000), (200, 80_000), (300, 1000)],
    }
    assert training._training_clock(logged, 0) == pytest.approx({0: 0, 100: 2, 200: 4, 300: 6})
    logged["losses/loss"] = [(200, 1.0), (300, 1.0)]
    assert training._training_clock(logged, 1) == pytest.approx({0: 0, 100: 2, 200: 3, 300: 5})


def test_compressed_frames_are_judged_against_the_peers_and_against_raw_ones():
    figures = {"SB3": 3000, "cpprb, stack_compress": 2000, "raw": 100, "packed": 130}
    on_cpu = targets.cells(record("packed-sample", figures, storage="host"))
    figures |= {"raw, captured": 200, "packed, captured": 50}
    on_gpu = targets.cells(record("packed-sample", figures, storage="pinned"))
    found = {name: (cell.value, cell.holds) for name, cell in (on_cpu | on_gpu).items()}
    assert found == {"ratio": (1.3, False), "gain": (40, False), "over raw": (4, True)}


def verdicts(record):
    return {name: (cell.value, cell.holds) for name, cell in targets.cells(record).items()}


def test_a_compiled_update_is_judged_against_the_faster_graph_made_by_hand():
    figures = {"captured": 600, "compiled": 250, "by hand": 300, "by hand, fused Adam": 200}
    found = verdicts(record("update", figures, device="cuda", precision="high"))
    assert found == {"gain over captured": (2.4, True), "gain over by hand": (0.8, False)}


@pytest.mark.parametrize(
    ("name", "holds"), [("SAC, Ant", False), ("SAC, Ant, 32 updates at once", True)]
)
def test_the_compiled_classes_are_judged_against_sbx(name, holds):
    figures = {"SB3": 100, "SBX": 400, "ours": 700, "ours, compiled": 1000}
    race = record("sbx", figures, name=name, batch=None, device="cuda")
    assert verdicts(race) == {"gain over SBX": (2.5, holds)}


def test_tqc_is_judged_against_its_original_and_against_sbx():
    figures = {"plain": 100, "SBX": 400, "ours": 500, "ours, compiled": 1000}
    assert verdicts(record("plugin", figures, name="TQC, HalfCheetah", device="cuda")) == {
        "gain": (5, False),
        "gain over SBX": (1.25, False),
        "gain, compiled": (10, True),
        "gain over SBX, compiled": (2.5, True),
    }


def test_the_row_says_why_a_peer_is_left_out():
    race = record("sbx", {"SB3": 100, "ours, compiled": 1000}, device="cuda")
    race["left out"] = {"SBX": "not importable"}
    assert "| 100 ±0 | 1,000 ±0 | not importable |" in report.markdown([race])


def test_only_the_second_start_has_a_target_for_compiling():
    run = record("compile", {"not compiled": 200, "compiled": 300}, device="cuda")
    run |= {"first start": 40, "second start": 8}
    assert verdicts(run) == {"second start": (8, True)}
    assert f"| 1.50{targets.TIMES} | 40.0 s | 8.0 s |" in report.markdown([run])


SIDES = """
import os, time
from benchmarks.harness import sides

def absent():
    raise sides.Unavailable("not installed")

makers = {"works": lambda: sides.Side(lambda steps: steps, 7), "absent": absent}
makers |= {"raises": lambda: 1 / 0, "dies": lambda: os._exit(1)}
try:
    with sides.prepared({("race", name): make for name, make in makers.items()}) as races:
        print(list(races.speeds("race", 0.001)), races.notes("race"))
except RuntimeError as error:
    print(error)
with sides.prepared({("race", "hangs"): lambda: time.sleep(1000)}, patience=0.1):
    pass
"""


def test_sides_that_fail_are_named_after_the_others_have_raced():
    command = [sys.executable, "-c", SIDES]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    reasons = {"absent": "not installed", "raises": "ZeroDivisionError: division by zero"}
    notes = {"warm-up": {"works": 7.0}, "left out": reasons | {"dies": "its process died"}}
    assert f"['works'] {notes}\nThese sides failed: race: raises; race: dies.\n" in run.stdout
    assert run.stderr.endswith("These sides failed: race: hangs.\n")


def test_the_report_names_a_miss_and_has_its_charts(tmp_path):
    records = [pinned(5e6, 100, 10), record("cpu", {"SB3": 3, "ours": 1}), pong(0, 40)]
    assert "| 0 of 1 | Atari 32 |" in report.markdown(records)
    charts.draw(records, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"speed.png", "learning.png"}


@pytest.mark.parametrize("spoiled", range(4))
def test_a_wrong_sample_fails_the_check(spoiled):
    load, cpu = workloads.workload("halfcheetah"), torch.device("cpu")
    batch = load.filled(2000, device=cpu).sample(8)
    fields = [batch.obs, batch.action, batch.reward, batch.next_obs]
    load.verify("ours", 8, cpu, *fields)
    for rows in (slice(7), [spoiled] * 8):
        with pytest.raises(AssertionError, match="8 random steps"):
            load.verify("ours", 8, cpu, *(field[rows] for field in fields))
    fields[spoiled][5] += 1
    with pytest.raises(AssertionError, match="wrong data"):
        load.verify("ours", 8, cpu, *fields)


def test_the_command_runs_a_part_beside_its_peers(tmp_path):
    for peer in ("stable_baselines3", "cpprb", "torchrl"):
        pytest.importorskip(peer)
    command = [sys.executable, "-m", "benchmarks", "halfcheetah", "--rows=2000", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    records = json.loads((tmp_path / "halfcheetah.json").read_text())
    assert [r["batch"] for r in records if r["kind"] == "cpu"] == [256, 4096, 32768]
    assert set(records[0]["figures"]) == {"SB3", "cpprb", "TorchRL", "ours"}
    assert "| HalfCheetah | 4,096 |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("module", "size", "row"),
    [("memory", "--rows=2000", "| load"), ("plugin.datasets", "--steps=20000", "| add_from, 10 |")],
)
def test_a_benchmark_outside_the_suite_runs(module, size, row):
    pytest.importorskip("h5py")
    command = [sys.executable, "-m", f"benchmarks.{module}", size, "--repeats=1"]
    assert row in subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
