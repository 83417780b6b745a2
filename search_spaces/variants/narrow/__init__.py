"""Version 1 of the variant `narrow_weights`: a matmul whose weights stay packed in 4 or 8 bits.

Stored traces apply to the very function that this package writes, so it imports only the plain IR
and frozen code. Once it is released, a change to its output needs a new version.
"""
