"""How plans are chosen and remembered, against a stand-in that lists plans of known quality."""

import json
import shutil

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlbuffers.ops import CudnnConv2d
from rlbuffers.ops.conv import choice, layer, plans, store, tuning
from tests.ops.conftest import forget_plans
from tests.ops.stand_in import Engine
from tests.ops.test_conv import assert_matches_float64


@torch.no_grad()
def run(batch=1, **options):
    conv = CudnnConv2d(2, 2, 1, **options)
    input = torch.randn(batch, 2, 2, 2)
    torch.testing.assert_close(conv(input), torch.conv2d(input, conv.weight, conv.bias))
    return conv.explain()


def test_the_fastest_plan_that_is_right_wins(stand_in):
    stand_in.engines = [
        Engine("slow", 50),
        Engine("unbuilt", 1, builds=False),
        Engine("unlaunched", 1, launches=False),
        Engine("sloppy", 2, error=0.02),
        Engine("nan", 2, error=float("nan")),
        Engine("narrowing", 1, notes=("DOWN_CONVERT_INPUTS",)),
        Engine("good", 5, workspace=1234),
    ]
    assert run() == (
        "cudnn: 5.0 us forward, against 1000.0 us for torch\n"
        "  forward pass: plan good, workspace 1,234 bytes"
    )


def test_torch_runs_where_it_is_faster(stand_in):
    stand_in.torch_microseconds = 9
    assert run() == "torch: 9.0 us forward, against 10.0 us for cuDNN's best plans"


@pytest.mark.parametrize(("host", "eager"), [(20, "cudnn:"), (990, "torch:")])
def test_an_eager_call_counts_the_host_and_a_captured_one_does_not(stand_in, host, eager):
    stand_in.host_microseconds = host  # on the GPU, cuDNN takes 10 and torch 1,000
    assert run().startswith(eager)
    stand_in.launched.clear()
    assert run().startswith(eager)
    assert len(stand_in.launched) == (eager == "cudnn:")
    stand_in.capturing = True
    assert run().startswith("cudnn: 10.0 us forward")
    stand_in.capturing = False
    assert run().startswith(eager)


def test_a_compiled_call_does_not_count_the_host(stand_in):
    stand_in.host_microseconds = 5000
    torch.compiler.reset()
    conv, input = CudnnConv2d(2, 2, 1), torch.randn(1, 2, 2, 2)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for call, path in ((conv, "torch:"), (compiled, "cudnn:"), (conv, "torch:")):
        assert_matches_float64(conv, input, run=call)
        assert conv.explain().startswith(path)


def test_stored_plans_are_built_only_for_a_capture_which_tries_none(stand_in, tmp_path):
    stand_in.host_microseconds = 5000
    stand_in.engines = [Engine("slow", 9), Engine("fast", 5)]
    run()
    forget_plans()
    stand_in.graphs = stand_in.timings = 0
    stand_in.launched.clear()
    assert run().startswith("torch:")
    assert stand_in.graphs == 0
    shutil.rmtree(tmp_path / "cache")
    stand_in.capturing = True
    assert "plan fast" in run()
    assert (stand_in.timings, len(stand_in.launched)) == (0, 1)


def test_a_stored_plan_that_is_gone_costs_one_process_its_gain(stand_in):
    stand_in.host_microseconds = 5000
    run()
    stand_in.engines = [Engine("new")]
    for expected in ("torch: cuDNN does not list the stored plan", "plan new"):
        forget_plans()
        stand_in.capturing = False
        run()
        stand_in.capturing = True
        assert expected in run()


def test_a_call_whose_choice_was_dropped_is_tuned_again(stand_in, monkeypatch):
    monkeypatch.setattr(choice, "_MOST_ENTRIES", 2)
    stand_in.host_microseconds = 5000
    for limit in (None, 100, 101, None):
        run(workspace_limit=limit)
    stand_in.capturing = True
    assert run().startswith("cudnn:")


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True),
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.no_grad,
    ],
    ids=["tf32", "deterministic", "autocast", "no_grad"],
)
def test_one_eager_call_under_a_new_setting_prepares_its_capture(stand_in, setting):
    stand_in.host_microseconds = 5000
    conv, input = CudnnConv2d(2, 2, 1), torch.randn(1, 2, 2, 2)
    conv(input)
    with setting():
        conv(input)
        stand_in.capturing = True
        conv(input)
    assert conv.explain().startswith("cudnn:")


@pytest.mark.parametrize(
    "change",
    [
        {"stride": (2, 1)},
        {"padding": (1, 0)},
        {"dilation": [1, 2]},
        {"activation": "relu"},
        {"input_scale": 0.5},
    ],
    ids=str,
)
def test_a_repeated_call_sees_a_changed_setting(stand_in, change):
    stand_in.host_microseconds = 5000
    conv, input = CudnnConv2d(2, 2, 2), torch.randn(1, 2, 5, 5)
    conv(input)
    vars(conv).update(change)
    assert_matches_float64(conv, input)
    assert len(choice.shortcuts) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1, "stride": 2, "activation": "relu", "input_scale": 0.5},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_a_repeated_call_is_checked_once_and_gives_the_same(stand_in, monkeypatch, options):
    stand_in.host_microseconds = 5000
    conv = CudnnConv2d(2, 2, 2, **options)
    input = torch.randint(256, (1, 2, 5, 5), dtype=torch.uint8)
    conv(input)
    monkeypatch.delattr(CudnnConv2d, "_check")
    assert_matches_float64(conv, input)


@pytest.mark.parametrize(
    ("engines", "reason"),
    [
        ([], "cuDNN does not support the forward pass (No valid engine configs)"),
        ([Engine("a", builds=False)], "cuDNN has no plan that runs the forward pass"),
        ([Engine("a", error=0.02)], "no cuDNN plan for the forward pass is accurate enough"),
    ],
)
def test_torch_runs_where_no_plan_will_do(stand_in, engines, reason):
    stand_in.engines = engines
    assert run() == f"torch: {reason}"


def test_a_workspace_limit_picks_another_plan(stand_in):
    stand_in.engines = [Engine("big", 1, 10_622_175), Engine("small", 2000, 4096)]
    assert "plan big, workspace 10,622,175 bytes" in run()
    assert "plan small, workspace 4,096 bytes" in run(workspace_limit=10_000_000)
    assert run(workspace_limit=0).endswith("no plan that runs the forward pass in 0 bytes")


def test_determinism_filters_plans_and_times_nothing(stand_in, monkeypatch):
    stand_in.engines = [
        Engine("atomic", 1, notes=("NONDETERMINISTIC",)),
        Engine("first", 9),
        Engine("faster", 5),
    ]
    assert "plan atomic" in run()
    stand_in.timings = 0
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert run().startswith("torch: deterministic")
    stand_in.capturing = True
    assert "plan first" in run()
    assert stand_in.timings == 0


def test_determinism_that_is_switched_on_before_backward_counts(stand_in, monkeypatch):
    conv = CudnnConv2d(2, 2, 1)
    output = conv(torch.ones(1, 2, 2, 2))
    stand_in.launched.clear()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    output.sum().backward()
    assert stand_in.launched == []
    assert conv.weight.grad.unique().tolist() == [4]


def test_tf32_is_used_only_where_allowed(stand_in, monkeypatch):
    stand_in.engines = [Engine("tf32", 1, notes=("TENSOR_CORE",)), Engine("exact", 5)]
    assert "plan tf32" in run()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert "plan exact" in run()


def test_disabling_cudnn_disables_it(stand_in, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert run() == "torch: torch.backends.cudnn.enabled is False"


def test_a_missing_extra_and_the_cpu_are_given_as_reasons(monkeypatch):
    monkeypatch.setattr(choice, "MISSING", "it is not installed")
    assert layer._obstacle(torch.device("cuda"), torch.float32) == "it is not installed"
    assert run() == "torch: the layer is on the cpu device"


def test_the_first_call_tunes_the_backward_pass_too_and_leaves_the_random_state(stand_in):
    conv, input = CudnnConv2d(2, 2, 1), torch.randn(1, 2, 2, 2, requires_grad=True)
    state = torch.get_rng_state()
    output = conv(input)
    assert torch.equal(torch.get_rng_state(), state)
    stand_in.launched.clear()
    output.sum().backward()
    conv(input)
    assert len(stand_in.launched) == 3


def test_a_shape_met_in_capture_is_tuned_later(stand_in):
    stand_in.capturing = True
    assert "first met during graph capture" in run()
    assert stand_in.launched == []
    stand_in.capturing = False
    assert run().startswith("cudnn:")


def test_torch_does_not_time_its_own_plans_in_a_capture(stand_in, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    conv2d, seen = torch.conv2d, []
    monkeypatch.setattr(
        torch,
        "conv2d",
        lambda *given: (seen.append(torch.backends.cudnn.benchmark), conv2d(*given))[1],
    )
    stand_in.capturing = True
    conv = CudnnConv2d(3, 8, 4, 2, activation="relu", input_scale=0.5)
    input = torch.randn(2, 3, 6, 6, requires_grad=True)
    assert_matches_float64(conv, input)
    assert (seen, torch.backends.cudnn.benchmark) == ([False], True)


def test_a_checkpoint_survives_a_change_of_path(stand_in, monkeypatch):
    conv = CudnnConv2d(3, 8, 4, 2, activation="relu")

    def run_then_allow_tuning(input):
        with monkeypatch.context() as patch:
            patch.setattr(choice._Budget, "admits", lambda self, shape: False)
            output = checkpoint(conv, input, use_reentrant=False)
        assert conv.explain().startswith("torch:")
        return output

    input = torch.randn(2, 3, 6, 6, requires_grad=True)
    assert_matches_float64(conv, input, run=run_then_allow_tuning)
    assert choice._choices


def test_a_stream_of_shapes_is_tuned_ever_more_rarely(stand_in, monkeypatch):
    monkeypatch.setattr(choice, "_FREE_SHAPES", 2)
    monkeypatch.setattr(choice, "_FIRST_WAIT", 4)
    tuned = [batch for batch in range(1, 41) if run(batch).startswith("cudnn:")]
    assert tuned == [1, 2, 7, 16, 33]
    assert run(7).startswith("cudnn:")


def test_the_caches_are_bounded(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_MOST_ENTRIES", 2)
    monkeypatch.setattr(store, "_MOST_ENTRIES", 4)
    for limit in range(100, 107):
        run(workspace_limit=limit)
    assert len(choice._choices) == len(choice._budgets) == 2
    assert 1 <= len(list(tmp_path.glob("cache/conv/*"))) <= 4


def test_a_new_process_times_nothing_until_the_platform_changes(stand_in, monkeypatch):
    stand_in.engines = [Engine("slow", 9), Engine("fast", 5)]
    first = run()
    forget_plans()
    stand_in.timings = 0
    assert (run(), stand_in.timings) == (first, 0)
    forget_plans()
    monkeypatch.setattr(tuning, "_platform", lambda device: "another GPU")
    assert run() == first
    assert stand_in.timings > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: b"\xff\x00" + old,
        lambda old: b"[1]",
        lambda old: json.dumps({**json.loads(old), "value": 3}).encode(),
        lambda old: json.dumps({**json.loads(old), "value": "gone"}).encode(),
    ],
)
def test_damaged_entries_are_ignored(stand_in, tmp_path, damage):
    first = run()
    files = list(tmp_path.glob("cache/conv/*"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    forget_plans()
    assert run() == first


def test_an_unusable_cache_folder_is_no_error(stand_in, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert run().startswith("cudnn:")


def test_a_captured_plan_outlives_the_caches(stand_in):
    run()
    ((route, _),) = choice._choices.values()
    stand_in.capturing = True
    run()
    assert route.plans["forward pass"] in plans._captured


@pytest.mark.parametrize(
    "wrong",
    [
        torch.zeros(2, 2, 2, 2).permute(0, 3, 1, 2),
        torch.zeros(1, 2, 2, 2).half().permute(0, 3, 1, 2),
        torch.zeros(1, 2, 2, 2, device="meta").permute(0, 3, 1, 2),
        torch.zeros(1, 2, 2, 2),
        torch.zeros(9)[1:].view(1, 2, 2, 2).permute(0, 3, 1, 2),
    ],
    ids=["shape", "dtype", "device", "layout", "alignment"],
)
def test_a_plan_checks_what_cudnn_does_not(stand_in, wrong):
    run(bias=False)
    ((route, _),) = choice._choices.values()
    stand_in.launched.clear()
    input = torch.zeros(1, 2, 2, 2).permute(0, 3, 1, 2)
    with pytest.raises(RuntimeError, match="needs a dense channels-last"):
        route.plans["forward pass"].run([input, torch.zeros(2, 2, 1, 1), wrong])
    assert stand_in.launched == []
