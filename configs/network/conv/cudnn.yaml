_target_: rlbuffers.ops.CudnnConv2d
_partial_: true
workspace_limit: null
