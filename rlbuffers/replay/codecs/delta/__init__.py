"""The codec of `compress=True`: a frame is kept as the words in which it differs from a keyframe.

`format` describes the bytes, and `file` those of a snapshot. `codec` owns the memory, in `pages`.
`encode_cpu` chooses keyframes and lists the copies, and `deltas_*` make and apply single deltas.
"""
