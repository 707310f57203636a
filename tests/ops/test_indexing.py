"""Safe indexing equals torch's on good indices, and reports and survives bad ones."""

import contextlib
import pickle
import random

import pytest
import torch
from torch import nn

from rlbuffers.ops import (
    BadIndexError,
    SafeEmbedding,
    check,
    safe_gather,
    safe_index_select,
    safe_scatter,
    safe_scatter_add,
)
from tests.ops.conftest import run_python


@contextlib.contextmanager
def reported(match=None):
    """Expects a BadIndexError, at the call or from check(), and only once."""
    with pytest.raises(BadIndexError, match=match) as caught:
        yield caught
        check()
    check()


@pytest.fixture
def on(index_device):
    return lambda values, **options: torch.tensor(values, device=index_device, **options)


def table_of(weight, **options):
    return SafeEmbedding(*weight.shape, _weight=weight, **options)


def test_the_error_names_the_table_the_id_and_the_size_it_needs(index_device, on):
    table = SafeEmbedding(3, 5, name="max_embedding", device=index_device)
    with reported() as caught:
        table(on([[0, 1, 2], [2, 3, 9]]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == (
        "max_embedding got index 3 at position [1, 1], but the valid range is 0 to 2. "
        "To hold this id, the table needs 4 rows."
    )
    assert (error.name, error.index, error.position, error.size) == ("max_embedding", 3, (1, 1), 3)
    assert isinstance(error, IndexError)
    assert torch.equal(table(on([2])), table.weight[2:])


@pytest.mark.parametrize("bad", [-4993021444723710459, 4575432887736600530, 2**32 + 1, -1, 3])
def test_every_op_shows_a_bad_index_in_full(on, bad):
    values, index = on([1.0, 2, 3]), on([1, bad])
    for op in (
        lambda: safe_gather(values, 0, index, name="here"),
        lambda: safe_index_select(values, 0, index, name="here"),
        lambda: safe_scatter(values, 0, index, 5, name="here"),
        lambda: safe_scatter_add(values, 0, index, values, name="here"),
        lambda: table_of(values[:, None], name="here", padding_idx=-1)(index),
    ):
        with reported(rf"here got index {bad} at position \[1\], but the valid range is 0 to 2"):
            op()


@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_a_bad_index_reads_zero_writes_nothing_and_has_no_gradient(on, bad):
    index, zero = on([2, bad]), {"on_bad_index": "zero"}
    values = on([torch.inf, 2, 3], requires_grad=True)
    src = on([10.0, torch.nan], requires_grad=True)
    table = table_of(values.detach()[:, None], **zero)
    for output, leaf in (
        (safe_gather(values, 0, index, **zero), values),
        (safe_index_select(values, 0, index, **zero), values),
        (table(index)[:, 0], table.weight),
    ):
        assert output.tolist() == [3, 0]
        (grad,) = torch.autograd.grad(output, leaf, on([5.0, torch.nan]))
        assert grad.flatten().tolist() == [0, 0, 5]
    for op, last, kept in ((safe_scatter, 10, 0), (safe_scatter_add, 13, 6)):
        output = op(values, 0, index, src, **zero)
        assert output.tolist() == [torch.inf, 2, last]
        grads = torch.autograd.grad(output, [values, src], on([4.0, 5, 6]))
        assert [grad.tolist() for grad in grads] == [[4, 5, kept], [6, 0]]
    check()


@pytest.mark.parametrize("seed", range(12))
def test_good_indices_give_the_values_and_gradients_of_torch(index_device, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 6]) for _ in range(draw.randint(1, 4))]
    shape[draw.randrange(len(shape))] = draw.choice([2, 17, 300])
    dim = draw.randrange(-len(shape), len(shape))
    input = torch.randn(shape[::-1], dtype=torch.float64, device=index_device)
    input = input.permute(*reversed(range(len(shape)))) if seed % 2 else input.view(shape)
    index_shape = [draw.randint(1, length) for length in shape]
    distinct = torch.rand([*index_shape[:dim], shape[dim], *index_shape[dim:][1:]]).argsort(dim)
    distinct = distinct.narrow(dim, 0, index_shape[dim]).to(index_device)
    index = (distinct // 2).to(draw.choice([torch.int32, torch.int64]))
    src = torch.randn(index_shape, dtype=torch.float64, device=index_device, requires_grad=True)
    input.requires_grad_()
    for ours, theirs, arguments in (
        (safe_gather, torch.gather, (index,)),
        (safe_index_select, torch.index_select, (index.flatten()[:40:2],)),
        (safe_scatter, torch.scatter, (distinct, src)),
        (safe_scatter, torch.scatter, (index, 2.5)),
        (safe_scatter_add, torch.scatter_add, (index, src)),
    ):
        results = []
        for op in (ours, theirs):
            output = op(input, dim, *arguments)
            loss = output.sin().sum()
            results.append(
                [output, *torch.autograd.grad(loss, [input, src], materialize_grads=True)]
            )
        torch.testing.assert_close(*results)
    check()


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.cfloat],
    ids=str,
)
def test_any_dtype_is_gathered(on, dtype):
    output = safe_gather(on([0, 1]).to(dtype), 0, on([1, 2, 0]), on_bad_index="zero")
    assert (output.dtype, output.tolist()) == (dtype, [1, 0, 0])


def test_the_other_arguments_of_torch_work(on):
    values, out = on([1.0, 2, 3]), on([])
    assert safe_gather(values, 0, on([2, 0]), out=out) is out
    assert out.tolist() == [3, 1]
    assert safe_scatter(values, 0, on([1]), value=4, reduce="multiply").tolist() == [1, 8, 3]
    assert safe_gather(values, 0, on(1)).tolist() == 2
    assert safe_index_select(values, 0, on(1)).tolist() == [2]
    assert safe_scatter(on(1.0), 0, on(0), 7).tolist() == 7
    safe_gather(values.requires_grad_(), 0, on([2, 2]), sparse_grad=True).sum().backward()
    assert values.grad.is_sparse
    assert values.grad.to_dense().tolist() == [0, 0, 2]


def test_second_derivatives_are_right(on):
    values = on([[1.0, 2], [3, 4]], dtype=torch.float64, requires_grad=True)
    index, zero = on([[1, 5], [0, 0]]), {"on_bad_index": "zero"}
    table = table_of(values.detach(), **zero)
    assert torch.autograd.gradgradcheck(lambda x: safe_gather(x, 1, index, **zero) ** 2, values)
    assert torch.autograd.gradgradcheck(
        lambda x: torch.func.functional_call(table, {"weight": x}, index) ** 2, values
    )


def test_vmap_works(on):
    pick = torch.vmap(lambda row, index: safe_gather(row, 0, index))
    with reported("index 2"):
        assert pick(on([[1, 2], [3, 4]]), on([[1], [2]])).tolist() == [[2], [0]]


def test_the_first_offender_is_reported(index_device, on):
    index = torch.zeros(5000, dtype=torch.int64, device=index_device)
    index[2500:] = torch.arange(7, 2507)
    with reported(r"first got index 7 at position \[2500\]"):
        safe_gather(on([1.0]), 0, index, name="first")
        safe_gather(on([1.0]), 0, on([4]), name="second")


def test_calls_that_differ_only_in_address_or_strides_are_each_right(index_device, on):
    values, ids = torch.arange(200.0, device=index_device), on([1, 0, 1])
    for table in (
        values[:32].view(2, 16),
        values[1:33].view(2, 16),
        values[:32].view(16, 2).t(),
        values[:128].view(2, 64)[:, ::4],
        values[:32].view(2, 16).double(),
    ):
        for index in (ids[:2], ids[1:], ids[:2].int()) * 2:
            assert torch.equal(safe_index_select(table, 0, index), table[index])


def test_a_later_call_raises_what_has_arrived(index_device, on):
    with pytest.raises(BadIndexError, match="earlier"):
        safe_gather(on([1.0]), 0, on([1]), name="earlier").tolist()
        safe_gather(on([1.0]), 0, on([0]))
    check()


def test_the_cpu_raises_at_the_call():
    with pytest.raises(BadIndexError):
        safe_gather(torch.ones(2), 0, torch.tensor([2]))


def test_a_warning_is_given_and_hides_no_error(on):
    with pytest.warns(RuntimeWarning, match="mild got index 5"), reported("grave got index 6"):
        safe_gather(on([1.0]), 0, on([5]), name="mild", on_bad_index="warn")
        safe_gather(on([1.0]), 0, on([6]), name="grave")


def test_the_padding_row_gets_no_gradient(index_device, on):
    table = SafeEmbedding(4, 1, padding_idx=0, device=index_device)
    table(on([0, 2, 2, 0])).sum().backward()
    assert table.weight.grad.flatten().tolist() == [0, 0, 2, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": -2},
        {"max_norm": 1.5},
        {"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 1},
        {"scale_grad_by_freq": True},
        {"sparse": True},
        {"sparse": True, "padding_idx": 3},
    ],
    ids=str,
)
def test_a_table_acts_as_if_the_bad_ids_were_not_there(index_device, on, options):
    theirs = nn.Embedding(5, 6, **options, device=index_device)
    nn.init.normal_(theirs.weight)
    ours = table_of(theirs.weight.detach().clone(), **options, on_bad_index="zero")
    ids, good = on([0, 5, 3, 0, -1, 1], dtype=torch.int32), on([0, 2, 3, 5])
    grad = torch.randn(6, 6, device=index_device)
    output, expected = ours(ids), theirs(ids[good])
    output.backward(grad)
    expected.backward(grad[good])
    torch.testing.assert_close(output, torch.zeros_like(grad).index_copy(0, good, expected))
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert ours.weight.grad.layout == theirs.weight.grad.layout
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


def test_a_bad_id_renormalises_no_row(on):
    table = table_of(on([[3.0, 4]] * 3), max_norm=1.0)
    with reported("index 3"):
        table(on([3, -1]))
    assert table.weight.tolist() == [[3, 4]] * 3


@pytest.mark.parametrize(("width", "shape"), [(4, (0,)), (4, (2, 0)), (0, (2,)), (4, ())])
def test_empty_ids_and_tables_give_what_torch_gives(index_device, width, shape):
    table = SafeEmbedding(3, width, device=index_device)
    ids = torch.ones(shape, dtype=torch.int64, device=index_device)
    output = table(ids)
    assert torch.equal(output, torch.embedding(table.weight, ids))
    output.sum().backward()
    assert table.weight.grad.sum() == output.numel()


def test_nothing_can_be_read_from_an_empty_dimension(on):
    with reported("the dimension is empty"):
        safe_gather(on([]), 0, on([0]))
    assert safe_index_select(on([]), 0, on([0]), on_bad_index="zero").tolist() == [0]
    with reported("index 3"):
        table_of(on([[]] * 3))(on([3]))


def test_from_pretrained_makes_a_frozen_safe_table():
    table = SafeEmbedding.from_pretrained(torch.eye(2))
    assert not table.weight.requires_grad
    assert list(table.state_dict()) == ["weight"]
    with reported("SafeEmbedding got index 2"):
        table(torch.tensor([2]))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x, i: safe_gather(x, 0, i.float()), TypeError, "not torch.float32"),
        (lambda x, i: safe_gather(x, 0, i.to("meta")), ValueError, "indices on meta"),
        (lambda x, i: safe_gather(x, 2, i), IndexError, "dim=2"),
        (lambda x, i: safe_gather(x, 0, i[0]), ValueError, r"shape \(3,\) for input"),
        (lambda x, i: safe_gather(x, 0, i), ValueError, "longer in any but dimension 0"),
        (lambda x, i: safe_index_select(x, 0, i), ValueError, "a vector"),
        (lambda x, i: safe_scatter_add(x, 1, i, x), ValueError, "for src"),
        (lambda x, i: safe_scatter(x, 1, i), TypeError, "src or value"),
        (lambda x, i: safe_gather(x, 1, i, on_bad_index="clip"), ValueError, "'clip'"),
        (lambda x, i: safe_gather(x, 1, i, out=i), ValueError, "out is torch.int64"),
    ],
)
def test_bad_arguments_are_named(on, call, error, cause):
    with pytest.raises(error, match=cause):
        call(on([[1.0, 2], [3, 4]]), on([[0, 0, 0]]))


@pytest.mark.parametrize("options", [{}, {"max_norm": 9.0, "scale_grad_by_freq": True}], ids=str)
def test_compiled_code_records_and_never_wraps_around(device, options):
    torch.compiler.reset()
    weight = torch.tensor([[1.0], [2], [3]], device=device)
    table = table_of(weight, padding_idx=-1, name="table", **options)

    def model(ids):
        rows, zero = table(ids)[:, 0], {"on_bad_index": "zero"}
        rows = rows + safe_gather(table.weight[:, 0], 0, ids, **zero)
        rows = rows + safe_index_select(table.weight[:, 0], 0, ids, **zero)
        return rows, safe_scatter_add(torch.zeros(3, device=device), 0, ids, rows + 1, **zero)

    backend = "inductor" if device.type == "cuda" or not options else "aot_eager"
    rows, sums = torch.compile(model, fullgraph=True, backend=backend)(
        torch.tensor([1, -1, 0], device=device)
    )
    sums.sum().backward()
    assert (rows.tolist(), sums.tolist()) == ([6, 0, 3], [4, 7, 0])
    assert table.weight.grad.flatten().tolist() == [3, 3, 0]
    with reported(r"table got index -1 at position \[1\]"):
        pass


@pytest.mark.gpu
def test_the_good_path_never_waits():
    table = SafeEmbedding(4, 8, max_norm=1.0, device="cuda")
    ids = torch.tensor([1, 3], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = safe_index_select(table(ids), 1, ids)
        safe_scatter_add(table.weight, 0, ids[:, None].expand(2, 2), rows).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert table.weight.grad[:, 1].tolist() == [1, 2, 1, 2]


@pytest.mark.gpu
def test_a_graph_reports_on_every_replay_even_if_it_was_the_first_use():
    printed = run_python(
        """
        import torch
        from rlbuffers.ops import BadIndexError, SafeEmbedding, check

        table = SafeEmbedding(3, 1, _weight=torch.ones(3, 1), name="state").cuda()
        ids, graph = torch.tensor([0, 0], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = table(ids).sum()
            total.backward()
        for value in (1, 7, 2, -8):
            ids[1] = value
            graph.replay()
            try:
                check()
            except BadIndexError as error:
                print(error.name, error.index, end=" ")
            print(total.item(), table.weight.grad.flatten().tolist())
        """
    )
    assert printed.splitlines() == [
        "2.0 [1.0, 1.0, 0.0]",
        "state 7 1.0 [1.0, 0.0, 0.0]",
        "2.0 [1.0, 0.0, 1.0]",
        "state -8 1.0 [1.0, 0.0, 0.0]",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_batch_has_the_gradient_of_torch(dtype):
    table = SafeEmbedding(500, 40, padding_idx=3, device="cuda", dtype=dtype)
    ids = torch.randint(500, (300, 100), device="cuda")
    ids[200:, 50:] = 500
    with reported(r"position \[200, 50\]"):
        table(ids).sum().backward()
    counts = ids.flatten().bincount()[:500].index_fill(0, torch.tensor(3, device="cuda"), 0)
    assert torch.equal(table.weight.grad, counts[:, None].expand(500, 40).to(dtype))
