from pathlib import Path

import pytest
import tvm
from numpy.testing import assert_equal
from tvm import relax, tirx
from tvm.relax import op

import tuner
from tuner.relax import legalize_with
from tuner.relax.prototypes import kernel_of_prototype
from tuner.workloads.user_code import import_file

EXAMPLE = Path(__file__).parents[3] / "examples" / "extern_kernel.py"
# Not a sum, so that a result shows which kernel ran.
SOURCE = """void mix(int n, const float *a, const float *b, float *out) {
  while (n--) out[n] = a[n] - b[n];
}"""
MIX = "void mix(int n, const float a[n], const float b[n], float out[n]);"


@pytest.fixture
def source():
    Path("mix.c").write_text(SOURCE)
    return "mix.c"


def test_the_extern_kernel_example_runs(capsys):
    example = import_file(EXAMPLE)
    example.main()
    assert capsys.readouterr().out.count("equal to NumPy") == 2
    legalized = legalize_with({"relax.matmul": example.call_matmul})(example.Model)
    assert legalized["main"].script().count("matmul_kernel") == 2


def test_a_call_that_no_kernel_fits_keeps_tvms_own(source, module_of, random, run):
    a, b, c = random(5), random(5), random(2, 5)
    module = module_of(lambda a, b, c: (a + b) + c, a, b, c)
    legalized = legalize_with({"add": MIX}, sources=source)(module)
    assert_equal(run(relax.get_pipeline("zero")(legalized), a, b, c), [a - b + c])


def test_symbolic_sizes_reach_an_exported_library(source, module_of, random):
    vector = ((tirx.Var("length", "int64"),), "float32")
    module = legalize_with({"add": MIX}, sources=[source])(module_of(op.add, vector, vector))
    tvm.compile(module, "llvm").export_library("model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
    for a, b in (random(2, 3), random(2, 70)):
        assert_equal(vm["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b)).numpy(), a - b)


def test_sizes_may_also_be_parameters_of_the_prim_func(source, module_of, random, run):
    kernel = kernel_of_prototype(MIX)
    with_size = tirx.PrimFunc(
        [*kernel.params, kernel.params[0].shape[0]], kernel.body, attrs=kernel.attrs
    )
    a, b = random(2, 9)
    module = legalize_with({"add": with_size}, sources=source)(module_of(op.add, a, b))
    assert_equal(run(module, a, b), [a - b])


@pytest.mark.parametrize(
    ("kernels", "sources", "text"),
    [
        ({"relax.plus": MIX}, (), "no operator 'relax.plus'"),
        ({"add": len}, (), "give a PrimFunc"),
        ({"add": "mix"}, (), "not a C prototype"),
        ({"add": "void mix(float *out)"}, (), "write a pointer as an array"),
        ({"add": "void mix(half out[n])"}, (), "uses the type half"),
        ({"add": "void mix(const float a[n])"}, (), "no result"),
        ({"add": "void mix(float out[n], int stride)"}, (), "stride of mix is not the size"),
        ({"add": MIX.replace("float", "double")}, (), "no kernel for relax.add fits"),
        ({"add": MIX.replace("b[n]", "b[4]")}, (), "no kernel for relax.add fits"),
        ({"add": MIX}, ["absent.c"], "there is no file"),
        ({"add": MIX.replace("mix", "mixx")}, ["mix.c"], "mixx"),
    ],
)
def test_bad_input_is_one_line(kernels, sources, text, source, module_of, random):
    with pytest.raises(tuner.InputError, match=text) as raised:
        legalize_with(kernels, sources=sources)(module_of(op.add, random(5), random(5)))
    assert "\n" not in str(raised.value)
