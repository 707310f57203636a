_target_: rlbuffers.ops.SafeEmbedding
_partial_: true
on_bad_index: raise
