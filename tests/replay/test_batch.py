import copy
import io
import itertools
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

from rlbuffers import Batch, Field
from tests.replay.support.helpers import assert_same_batch


@pytest.fixture
def batch(make_buffer):
    fields = {
        "obs": Field((2,), "float32", store="float16", stack=2),
        "action": {"a": Field((3,), "uint8")},
    }
    buffer = make_buffer(fields=fields)
    for t in range(1, 6):
        buffer.add([t, t + 1], {"a": [t] * 3}, t, [t + 1, t + 2], False, False)
    return buffer.sample(7)


def test_fields_are_contiguous_parts_of_one_block_that_never_overlap(batch):
    leaves = pytree.tree_leaves(batch)
    assert len({leaf.untyped_storage().data_ptr() for leaf in leaves}) == 1
    assert all(leaf.is_contiguous() and leaf.data_ptr() % 16 == 0 for leaf in leaves)
    spans = sorted((leaf.data_ptr(), leaf.data_ptr() + leaf.nbytes) for leaf in leaves)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    types = [batch[name].dtype for name in ("reward", "discount", "weight", "terminated", "key")]
    assert types == [torch.float32] * 3 + [torch.bool, torch.int64]


def test_clearing_obs_leaves_next_obs(batch):
    expected = (batch.obs + 1).tolist()
    batch.obs.zero_()
    assert batch.next_obs.tolist() == expected


def test_changing_the_reward_does_not_disturb_autograd(batch):
    weight = torch.ones(2, device=batch.obs.device, requires_grad=True)
    loss = (batch.obs * weight).sum()
    batch.reward -= 1
    loss.backward()
    assert weight.grad.tolist() == batch.obs.sum(0).tolist()


def test_a_batch_can_be_saved_pickled_and_moved(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    copies = torch.load(file), pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)
    for other in (*copies, batch.to("cpu")):
        assert isinstance(other, Batch)
        assert_same_batch(other, batch)


def test_reading_assigning_and_slicing():
    batch = Batch(x=torch.arange(6), nest={"y": torch.arange(12).view(6, 2)})
    batch["z"], batch.x = batch.x + 1, batch["x"] * 2
    assert (len(batch), list(batch), batch.z.tolist()) == (
        6,
        ["x", "nest", "z"],
        [1, 2, 3, 4, 5, 6],
    )
    assert batch[1::3].nest["y"].tolist() == [[2, 3], [8, 9]]
    assert batch[1::3].x.is_contiguous()
    assert [part.x.tolist() for part in batch.split(2)] == [[0, 2, 4], [6, 8, 10]]
    assert pytree.tree_map(torch.neg, batch).z[0] == -1
    with pytest.raises(ValueError, match="6 rows do not divide by 4"):
        batch.split(4)
    with pytest.raises(KeyError, match="no field 'w'"):
        batch["w"]


def test_joining():
    a, b, c = (Batch(x=torch.tensor(x)) for x in ([1, 2], [10, 20], [5, 6, 7, 8]))
    assert Batch.cat([a, b]).x.tolist() == [1, 2, 10, 20]
    assert Batch.cat([a, b], interleave=True).x.tolist() == [1, 10, 2, 20]
    assert Batch.cat([a, c], interleave=True).x.tolist() == [5, 1, 6, 7, 2, 8]
    with pytest.raises(ValueError, match="same fields"):
        Batch.cat([a, Batch(y=a.x)])


def test_compiled_code_can_sample_and_read_a_batch(make_buffer):
    buffer = make_buffer()
    buffer.add(1, 0, 2, 3, False, False)

    def target(batch):
        return batch.reward + batch.discount * batch["next_obs"]

    assert (
        torch.compile(target, fullgraph=True, backend="aot_eager")(buffer.sample(2)).tolist()
        == [3.5] * 2
    )
    assert torch.compile(lambda: target(buffer.sample(2)), backend="eager")().tolist() == [3.5] * 2
