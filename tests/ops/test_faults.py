import pytest
import torch

from rlbuffers.ops import check, faults


def test_a_site_raises_its_own_error_for_the_first_fault_only():
    site = faults.register(lambda position, value, detail: ValueError(position, value, detail))
    faults.of_layers.note(site, 1, -(2**63), 3)
    faults.of_layers.note(site, 4, 5, 6)
    with pytest.raises(ValueError) as caught:
        check()
    assert caught.value.args == (1, -(2**63), 3)
    assert faults.of_layers.report_for(site, torch.device("cpu"))[0] == 0
