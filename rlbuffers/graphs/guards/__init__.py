"""Finds the Python values that a function depends on, and checks them before each replay.

`watch` follows the frames of a real call. For each, `bytecode` says what its code may read, and
`reads` follows that to the `slots` that hold the values. Those become the `checks`.
"""
