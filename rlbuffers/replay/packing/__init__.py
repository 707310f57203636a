"""Compressed frames. `layout/segments.py` has their format.

A writer makes plain rows, whatever the fields. The `Packer` turns them into a list of copies, which
a storage makes in stream order. A gather then unpacks each frame as it loads it.
"""
