_target_: rlbuffers.agents.layers.TorchConv2d
_partial_: true
