"""Version 1 of the variants for narrow types: `narrow_weights` and `float32_sums`.

Stored traces apply to the very functions that this package writes, so it imports only the plain IR
and frozen code. Once it is released, a change to its output needs a new version.
"""
