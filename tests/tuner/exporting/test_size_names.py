"""What a library calls its ranged sizes."""

import numpy as np
import pytest

import tuner
from tuner.errors import InputError
from tuner.workloads.loading import load_workload


def test_sizes_with_one_name_in_c_are_renamed_as_the_error_says(tmp_path):
    def export(**dims):
        options = {"dims": dims, "untuned": True, "threads": 1, "db": tmp_path / "none.db"}
        return tuner.export("matmul:m=len_,n=4,k=len", tmp_path / "x.so", **options)

    with pytest.raises(InputError, match=r"len and len_ .* --dim len_=NEW --dim NEW=1\.\.2$"):
        export(len_=(1, 2), len=(2, 3))
    library = tuner.load(export(len_="Rows", Rows=(1, 2), len=(2, 3)).path)
    a, b = np.ones((2, 3), "float32"), np.ones((3, 4), "float32")
    np.testing.assert_array_equal(library(a, b, rows=2), a @ b)
    with pytest.raises(InputError, match=r"no input 'Rows'; .* any of the sizes rows, len$"):
        library(a, b, Rows=2)


def test_a_spec_does_not_merge_sizes_that_differ_only_in_case():
    with pytest.raises(InputError, match="cannot tell T from t"):
        load_workload("matmul:m=T,n=4,k=t", {"T": (1, 2), "t": (2, 3)})
