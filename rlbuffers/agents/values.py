"""Value heads: what a network's last outputs say about the return, and how they are learned.

A head has no weights. It reads outputs [..., B, size], and an update uses any head alike:

    target = head.target(reward, discount, head.distribution(next_outputs))
    losses, td_error = head.loss(outputs, target, huber_threshold)
"""

import torch
from torch import Tensor, nn

from rlbuffers.agents.losses import categorical_loss, categorical_target, huber, quantile_loss
from rlbuffers.checks import whole_number


class ValueHead(nn.Module):
    """The base of the heads. Its methods suit outputs that are themselves returns."""

    size: int  # how many outputs the network gives for one value

    def mean(self, outputs: Tensor) -> Tensor:
        """The expected return, [..., B]."""
        return outputs.mean(-1)

    def lower(self, outputs: Tensor) -> Tensor:
        """From two critics' outputs [2, B, size], picks in each row those with the lower mean."""
        first, second = self.mean(outputs)
        return outputs[0].where((first <= second)[:, None], outputs[1])

    def distribution(self, outputs: Tensor) -> Tensor:
        """The outputs in the form that `target` takes, in which several can be averaged."""
        return outputs

    def target(self, reward: Tensor, discount: Tensor, next_distribution: Tensor) -> Tensor:
        """The distribution of reward + discount * the next return, [..., B, size]."""
        return reward[:, None] + discount[:, None] * next_distribution

    def loss(self, outputs: Tensor, target: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        """The losses and the TD errors, both [..., B]. A Huber loss turns linear at `threshold`."""
        raise NotImplementedError


class ScalarHead(ValueHead):
    """The one output is the expected return."""

    size = 1

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def lower(self, outputs: Tensor) -> Tensor:
        return outputs.amin(0)

    def loss(self, outputs: Tensor, target: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        td_error = (target - outputs).squeeze(-1)
        return huber(td_error, threshold), td_error


class CategoricalHead(ValueHead):
    """The outputs are logits of the evenly spaced returns in `support` (Bellemare et al. 2017)."""

    support: Tensor

    def __init__(self, support: Tensor) -> None:
        super().__init__()
        self.size = len(support)
        self.register_buffer("support", support, persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def distribution(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def target(self, reward: Tensor, discount: Tensor, next_distribution: Tensor) -> Tensor:
        return categorical_target(reward, discount, next_distribution, self.support)

    def loss(self, outputs: Tensor, target: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        return categorical_loss(outputs, target)


class QuantileHead(ValueHead):
    """Output i is the return's quantile at the fraction (i + 0.5) / size (Dabney et al. 2018)."""

    fractions: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = whole_number(size, "the number of quantiles", 1)
        fractions = (torch.arange(self.size) + 0.5) / self.size
        self.register_buffer("fractions", fractions, persistent=False)

    def loss(self, outputs: Tensor, target: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        return quantile_loss(outputs, target, self.fractions, threshold)


def head_for_atoms(atoms: int, v_min: float, v_max: float) -> ValueHead:
    """The head that these options of an agent ask for."""
    atoms = whole_number(atoms, "atoms", 1)
    if not v_min < v_max:
        raise ValueError(f"v_min must be below v_max, but they are {v_min} and {v_max}.")
    return CategoricalHead(torch.linspace(v_min, v_max, atoms)) if atoms > 1 else ScalarHead()


def head_of_old_pickle(agent: nn.Module) -> ValueHead:
    """Release 0.1.0 pickled an agent with a `support` of its own, or with none, and no head."""
    support = getattr(agent, "support", None)
    return ScalarHead() if support is None or len(support) == 1 else CategoricalHead(support)
