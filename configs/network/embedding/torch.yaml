_target_: rlbuffers.agents.layers.TorchEmbedding
_partial_: true
