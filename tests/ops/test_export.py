"""A scripted, traced or exported model holds only torch's ops, and runs without this package."""

import copy

import pytest
import torch
from torch import nn

from rlbuffers.ops import (
    BadIndexError,
    CudnnConv2d,
    SafeEmbedding,
    replace_layers,
    safe_gather,
    safe_index_select,
    safe_scatter_add,
)
from tests.ops.conftest import run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.* deprecated"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

EXPORTERS = {
    "script": lambda model, input: torch.jit.script(model),
    "trace": lambda model, input: torch.jit.trace(model, input),
    "export": lambda model, input: torch.export.export(model, (input,)).module(),
    "strict": lambda model, input: torch.export.export(model, (input,), strict=True).module(),
}


def grid_model():
    """Ids [B, C, H] to features. The table's width becomes the width of the image."""
    return nn.Sequential(
        nn.Embedding(5, 6, padding_idx=0),
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False),
    )


def operators(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


def test_saved_programs_run_without_this_package(device, tmp_path):
    model, ids = grid_model().to(device), torch.randint(5, (3, 2, 4), device=device)
    torch.save((ids, model(ids)), tmp_path / "case")
    replace_layers(model)
    torch.jit.script(model).save(tmp_path / "script")
    torch.jit.trace(model, ids).save(tmp_path / "trace")
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "export.pt2")
    run_python(
        f"""
        import os, sys, torch

        sys.modules["rlbuffers"] = None
        os.chdir({str(tmp_path)!r})
        ids, expected = torch.load("case")
        exported = torch.export.load("export.pt2").module()
        for program in (torch.jit.load("script"), torch.jit.load("trace"), exported):
            torch.testing.assert_close(program(ids), expected)
        """
    )
    with pytest.raises(BadIndexError):  # the model itself is still ours
        model.cpu()(torch.full((1, 2, 4), 5))


def test_an_export_has_the_operators_and_free_shapes_that_it_had_before():
    plain, ids = nn.Sequential(*grid_model()[::2]), torch.randint(5, (3, 4, 7))
    shapes = ({0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC},)
    before, after = (
        torch.export.export(model, (ids,), dynamic_shapes=shapes)
        for model in (plain, replace_layers(copy.deepcopy(plain)))
    )
    assert operators(after) == operators(before)
    other = torch.randint(5, (9, 4, 3))
    torch.testing.assert_close(after.module()(other), plain(other))


def test_a_symbolic_trace_works():
    model, ids = replace_layers(grid_model()), torch.randint(5, (3, 2, 4))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(ids), model(ids))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_options_of_a_convolution_are_kept(exporter):
    conv = CudnnConv2d(1, 2, 1, bias=False, activation="relu", input_scale=0.5)
    conv.weight.data = torch.tensor([3.0, -1]).view(2, 1, 1, 1)
    frames = torch.tensor([[[[2, 200]]]], dtype=torch.uint8)
    program = EXPORTERS[exporter](conv, torch.zeros_like(frames))
    assert program(frames).flatten().tolist() == [3, 300, 0, 0]


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("options", "row"), [({}, 4), ({"max_norm": 2.0, "padding_idx": 0}, 2)])
def test_a_bad_id_still_raises_or_reads_zero(exporter, options, row):
    good, bad = torch.tensor([0, 0, 0]), torch.tensor([-1, 1, 2])
    strict, lenient = (
        SafeEmbedding(2, 1, _weight=torch.tensor([[1.0], [4]]), on_bad_index=policy, **options)
        for policy in ("raise", "zero")
    )
    found = EXPORTERS[exporter](lenient, good)(bad)
    assert found.flatten().tolist() == pytest.approx([0, row, 0])
    if not options:
        program = EXPORTERS[exporter](strict, good)
        with pytest.raises((IndexError, RuntimeError), match="index out of range"):
            program(bad)


class Picks(nn.Module):
    def forward(self, index):
        values = torch.tensor([1.0, 2, 3])
        first = safe_gather(values, 0, index[:1])
        rest = safe_index_select(values, 0, index, on_bad_index="zero")
        return safe_scatter_add(values, 0, index, first + rest, on_bad_index="zero")


@pytest.mark.parametrize("exporter", ["trace", "export", "strict"])
def test_the_functions_leave_no_op_of_this_package(exporter):
    program = EXPORTERS[exporter](Picks(), torch.tensor([0, 0]))
    assert "ops.rlbuffers" not in program.code
    assert program(torch.tensor([2, 7])).tolist() == [1, 2, 9]
