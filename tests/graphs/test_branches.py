from functools import partial

import pytest
import torch

from rlbuffers.graphs.branches import run_in_parallel


def test_without_capture_the_calls_run_in_turn():
    queue = [1, 2, 3]
    assert run_in_parallel(partial(queue.pop, 0), partial(queue.pop, 1)) == [1, 3]


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "streams"), [(torch.nn.Identity, 2), (torch.nn.BatchNorm1d, 1)])
def test_calls_that_share_a_module_with_state_get_no_branches(layer, streams):
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    call = partial(lambda: (x + 1, torch.cuda.current_stream().cuda_stream)[1])
    with torch.cuda.graph(graph):
        used = run_in_parallel(call, call, shared=layer(1))
    assert len(set(used)) == streams
