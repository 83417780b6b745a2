import subprocess
import sys

import pytest

from tuner.errors import InputError
from tuner.workloads.source import identify

CONV = "conv2d:c=8,h=7,w=7,k=4,r=3,pad=1,bias=1"


@pytest.mark.parametrize(
    "spelling",
    [
        CONV,
        " Conv2D : C = 8, H=7 ,w=7,k=4,r=3,pad=1,BIAS=True, ",
        "conv2d:bias=1,pad=1,r=3,k=4,w=7,h=7,c=008",
        "conv2d:c=8 h=7 w=7\tk=4\N{NO-BREAK SPACE}r=3 pad=1 bias=1",
        CONV + ",n=1,s=3,stride=1,dilation=1,groups=1,layout=NCHW,relu=0,dtype=float32",
    ],
)
def test_spellings_of_a_spec_have_one_key(spelling):
    assert identify(spelling, {}).key == CONV


@pytest.mark.parametrize("setting", ["s=1", "n=2", "relu=1", "layout=nhwc", "dtype=int8"])
def test_a_setting_that_is_not_the_default_is_in_the_key(setting):
    assert setting in identify(f"{CONV},{setting}", {}).key


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("matmull:m=1,n=1,k=1", "unknown op 'matmull'; did you mean matmul?"),
        ("softmax:n=1", "use one of matmul, conv2d, add"),
        ("matmul", "no value for m, n, k; write matmul:m=N,n=N,k=N"),
        ("matmul:m=4,n=4", "no value for k"),
        (CONV + ",strides=2", "unknown key 'strides'; did you mean stride?"),
        (CONV + ",padding=2", "did you mean pad?"),
        (CONV + ",C=8", "c is given twice"),
        (CONV + ",dtype=fp32", "did you mean float32?"),
        (CONV + ",dtype=float16", "use one of float32, int8"),
        (CONV + ",relu=2", "write relu=1 or relu=0"),
        (CONV + ",relu", "'relu' is not a setting"),
        (CONV + ",groups=8", "groups=8 does not divide k=4"),
        (CONV + ",dilation=5", "the window spans 11, more than h=7 with pad=1"),
        (CONV + ",s=10", "more than w=7"),
        (CONV + ",stride=0", "stride=0 is out of range"),
        ("add:m=-1,n=4", "m=-1 is out of range"),
        ("add:m=9999999999,n=4", "out of range"),
        ("add:m=1.5,n=4", "not a whole number"),
        ("add:m=,n=4", "not a whole number"),
        ("add:m=1 6,n=4", "'6' is not a setting"),
        ("add:m=1,024,n=4", "'024' is not a setting"),
        ("absent.onnx", "cannot read absent.onnx: No such file"),
        ("absent.py:main", "cannot read absent.py: No such file"),
        ("model.pt", "give a file (.py, .onnx, .pt2, .tflite, .mlir"),
        ("", "or a spec such as"),
    ],
)
def test_a_fault_gets_one_line(workload, message):
    with pytest.raises(InputError) as raised:
        identify(workload, {})
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_file_is_known_by_its_content_its_member_and_its_dims(tmp_path):
    first, moved, other = (tmp_path / name for name in ("a.py", "add:b.PY", "c.py"))
    for path, text in ((first, "x = 1"), (moved, "x = 1"), (other, "x = 2")):
        path.write_text(text)
    assert identify(first, {"m": 1, "n": 2}).key == identify(str(moved), {"n": 2, "m": 1}).key
    distinct = [(first, {}), (other, {}), (f"{first}:x", {}), (first, {"n": 1}), (first, {"n": 2})]
    assert len({identify(*arguments).key for arguments in distinct}) == len(distinct)
    assert identify(f"{first}:x", {"n": 2}).name == "a.py:x (n=2)"


def test_a_folder_is_not_a_model(tmp_path):
    (tmp_path / "model.onnx").mkdir()
    with pytest.raises(InputError, match="is not a file"):
        identify(tmp_path / "model.onnx", {})


@pytest.mark.parametrize("size", [-1, 1.5, True, "3x", (1, 2, 3), (-1, 4), "1..", 2**31])
def test_a_dim_must_be_a_size(size):
    with pytest.raises(InputError, match="is not a size"):
        identify(CONV, {"n": size})


def test_identifying_does_not_import_tvm():
    code = "import sys, tuner.workloads.source as s; s.identify('add:m=1,n=1', {});"
    code += "sys.exit('tvm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
