"""Samplers as users write them."""

import torch


class Recent:
    def pick(self, buffer, count):
        sizes = buffer.ring_sizes()
        env = torch.multinomial(sizes + 1e-9, count, replacement=True)
        age = (torch.rand(count, device=buffer.device) ** 2 * sizes[env]).long()
        return buffer.key_at(env, age), None


class Newest:
    """Always the newest transition of the first ring, with this weight."""

    def __init__(self, weight=None):
        self.weight = weight

    def pick(self, buffer, count):
        zeros = torch.zeros(count, dtype=torch.int64, device=buffer.device)
        return buffer.key_at(0, zeros), self.weight and zeros + float(self.weight)


class Fixed:
    def __init__(self, *result):
        self.result = result

    def pick(self, buffer, count):
        return self.result
