"""Version 1 of every variant. This package is released, and what it computes is frozen.

A stored trace applies only to the very function that it was made for, so these rewrites must give
that function for ever. They import nothing but each other and the plain IR (`ir`, `linear`,
`stages`, `task`, `errors`). An import contract holds that, and `tests/released` holds their output.

Other code may import from here. To change what it gets, write new code elsewhere, and give a
changed rewrite a new version in a package beside this one.
"""
