import pytest
from tvm import te, tirx

from tuner.exporting.objects import write_objects
from tuner.schedules.targets import open_target
from tuner.system.faults import Fault
from tuner.system.limits import Stop
from tuner.system.machine import available_cores
from tuner.system.workers import Worker


def function(formula):
    x = te.placeholder((8,), name="x")
    return te.create_prim_func([x, te.compute((8,), lambda i: formula(x[i]), name="y")])


def compiled(folder, **changes):
    functions = {f"kernel{i}": function(tirx.abs) for i in range(4)} | changes
    with Worker() as worker:
        return worker.call(120, Stop(), write_objects, open_target(None, 1), functions, folder)


def test_each_function_is_in_one_of_the_cores_files(tmp_path):
    objects = [(tmp_path / name).read_bytes() for name in compiled(tmp_path)[0]]
    assert len(objects) == min(available_cores(), 2)
    for number in range(4):
        assert sum(f"__tvm_ffi_kernel{number}".encode() in each for each in objects) == 1


def test_an_error_in_any_share_is_raised(tmp_path):
    unknown = function(lambda x: x + tirx.Var("unbound", "float32"))
    with pytest.raises(Fault, match="unbound"):
        compiled(tmp_path, kernel1=unknown)
