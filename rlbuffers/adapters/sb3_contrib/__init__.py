"""For sb3-contrib: its off-policy algorithms made fast."""

from rlbuffers.adapters._extras import needs_extra

with needs_extra("sb3-contrib"):
    from rlbuffers.adapters.sb3_contrib._algorithms import QRDQN, TQC, CrossQ

__all__ = ["QRDQN", "TQC", "CrossQ"]

for _public in (QRDQN, TQC, CrossQ):
    _public.__module__ = __name__  # pickles name a class by its module
