import pytest
import torch
from torch import nn

from rlbuffers.ops import BadIndexError, CudnnConv2d, SafeEmbedding, check, replace_layers


class OwnConv(nn.Conv2d):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tiles = nn.ModuleDict({"kind": nn.Embedding(5, 4, padding_idx=0)})
        shared = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.body = nn.Sequential(shared, nn.ReLU(inplace=True), shared, OwnConv(4, 4, 1))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.tiles["kind"].weight

    def forward(self, ids):
        return self.head(self.body(self.tiles["kind"](ids).permute(0, 3, 1, 2)).mean((2, 3)))


def test_exactly_the_plain_layers_are_swapped():
    model = Model()
    assert replace_layers(model) is model
    assert [type(layer) for layer in model.body] == [CudnnConv2d, nn.ReLU, CudnnConv2d, OwnConv]
    assert type(model.tiles["kind"]) is SafeEmbedding
    assert type(replace_layers(nn.Conv2d(1, 1, 1))) is CudnnConv2d


def test_optimisers_ties_hooks_and_values_survive(device, without_tf32):
    model, ids = Model().to(device), torch.randint(5, (2, 6, 6), device=device)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    before, names, calls = model(ids), list(model.state_dict()), []
    model.body[0].register_forward_hook(lambda *_: calls.append(1))
    after = replace_layers(model)(ids)
    torch.testing.assert_close(after, before)
    assert (list(model.state_dict()), len(calls)) == (names, 2)
    assert model.head.weight is model.tiles["kind"].weight
    weight = model.body[0].weight.detach().clone()
    after.sum().backward()
    optimiser.step()
    assert not torch.equal(model.body[0].weight, weight)


def test_a_table_is_named_by_its_path(device):
    model = replace_layers(Model().to(device))
    with pytest.raises(BadIndexError, match=r"tiles\.kind got index 5"):
        model(torch.full((1, 3, 3), 5, device=device))
        check()


def test_an_attribute_that_would_change_the_result_is_refused():
    model = Model()
    model.body[0].activation = "relu"
    with pytest.raises(ValueError, match=r"'body\.0' has an attribute 'activation'"):
        replace_layers(model)
    assert type(model.tiles["kind"]) is nn.Embedding
