from pathlib import Path

import pytest
from tvm import s_tir

import tuner
from tuner.cli.main import _run
from tuner.errors import ScheduleError
from tuner.lint.linter import ScheduleFile, write_checked
from tuner.workloads.user_code import import_file

ROOT = Path(__file__).parents[3]
OLDER = (ROOT / "tests/tuner/workloads/data/older_schedule.txt").read_text()
MODULE = OLDER.partition("# from tvm import tir")[0]
TILE_ADD = """
from tvm import tir
from tvm.script import tir as T

@T.prim_func
def add(A: T.Buffer((4, 4), "float32"), C: T.Buffer((4, 4), "float32")):
    B = T.alloc_buffer((4, 4))
    for i, j in T.grid(4, 4):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] + A[vi, vj]
    for i, j in T.grid(4, 4):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = B[vi, vj] * T.float32(3)

@T.prim_func
def desc(a: T.handle, c: T.handle):
    A = T.match_buffer(a, (2, 2), "float32", offset_factor=1)
    C = T.match_buffer(c, (2, 2), "float32", offset_factor=1)
    with T.block("root"):
        T.reads(A[0:2, 0:2])
        T.writes(C[0:2, 0:2])
        for i, j in T.grid(2, 2):
            with T.block("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = A[vi, vj] + A[vi, vj]

@T.prim_func
def impl(a: T.handle, c: T.handle):
    A = T.match_buffer(a, (2, 2), "float32", offset_factor=1, strides=[STRIDE, 1])
    C = T.match_buffer(c, (2, 2), "float32", offset_factor=1, strides=[4, 1])
    with T.block("root"):
        T.reads(A[0:2, 0:2])
        T.writes(C[0:2, 0:2])
        T.evaluate(T.call_extern("int32", "tile_add", A.access_ptr("r"), C.access_ptr("w")))

tir.TensorIntrin.register("tile_add", desc, impl)

def apply_trace(sch):
    i, j = sch.get_loops("B")
    (i0, i1), (j0, j1) = sch.split(i, [2, 2]), sch.split(j, [2, 2])
    sch.reorder(i0, j0, i1, j1)
    sch.vectorize(sch.get_loops("C")[1])
    sch.reverse_compute_at("C", i0)
    sch.tensorize(i1, "tile_add")
"""


@pytest.fixture
def lint(tmp_path, capsys, monkeypatch):
    """Lints a text as in.py, and gives the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(text, *options):
        Path("in.py").write_text(text)
        return _run(["lint", "in.py", *options]), "".join(capsys.readouterr())

    return run


def with_steps(*steps):
    """The steps start on line 26."""
    return MODULE + "def apply_trace(sch):\n" + "".join(f"    {step}\n" for step in steps)


def extents(path, block):
    file = import_file(Path(path))
    sch = s_tir.Schedule(file.Module)
    file.apply_trace(sch)
    return tuple(int(sch.get(loop).extent) for loop in sch.get_loops(block))


def test_the_order_case(lint):
    text = (ROOT / "examples/order_trace.py").read_text()
    line = text.splitlines().index("    sch.compute_at(conv, column)") + 1
    status, said = lint(text)
    assert status == 1
    assert f"in.py:{line}: lost-work: compute_at rebuilds the loops of conv2d_nchw" in said
    assert f"split on line {line - 3} and the reorder on line {line - 2}" in said
    assert "rc_0:64, rc_1:8, ry:3, rx:3, ff_1:2\n" in said and ":2, ax1:512, ax2:3, ax3:3\n" in said
    assert lint(text, "--fix", "-o", "out.py")[0] == 0
    assert extents("out.py", "conv2d_nchw")[4:] == (64, 8, 3, 3, 2)
    assert lint(Path("out.py").read_text()) == (0, "0 faults in in.py.\n")


def test_what_an_older_tvm_printed_is_repaired(lint):
    status, said = lint(OLDER, "--fix", "-o", "out.py")
    assert status == 0
    assert "in.py:34: lost-work" in said and "split on line 31 and the vectorize on line 32" in said
    assert extents("out.py", "B") == (16, 1, 4, 8)
    assert "'pragma_auto_unroll_max_step', 16)" in Path("out.py").read_text()


def test_a_gpu_schedule_is_checked_on_this_machine(lint):
    text = with_steps(
        "i, j = sch.get_loops('C')",
        "sch.bind(i, 'blockIdx.x'), sch.bind(j, 'threadIdx.x'), sch.set_scope('B', 0, 'shared')",
        "sch.bind(sch.get_loops('B')[1], 'threadIdx.x')",
        "sch.compute_at('B', i)",
    )
    status, said = lint(text, "--fix", "-o", "out.py")
    assert status == 0 and "now i:16 (bound), ax0:32 (bound)" in said and "GPU threads" in said


def test_wrong_strides_are_reported_and_not_repaired(lint):
    status, said = lint(TILE_ADD.replace("STRIDE", "2"), "--fix", "-o", "out.py")
    assert status == 1
    assert "in.py:46: strides: operand A of the intrinsic tile_add fixes its strides at" in said
    assert "[2, 1], but the tile of A has [4, 1]" in said
    assert "Cannot repair line 46" in said and "Repaired line 45" in said
    assert "in place of its external call" in said
    assert "strides" not in lint(TILE_ADD.replace("STRIDE", "4"))[1]


@pytest.mark.parametrize(
    ("steps", "finding", "refusal"),
    [
        (
            ["j = sch.get_loops('C')[1]", "sch.vectorize(j)", "sch.compute_at('B', j)"],
            "in.py:28: under-vector: compute_at places B under a loop that line 27 vectorizes",
            "order of the steps is not the cause",
        ),
        (
            [
                "inner = sch.split(sch.get_loops('B')[1], [None, 4])[1]",
                "sch.compute_at('B', sch.get_loops('C')[0])",
                "sch.vectorize(inner)",
            ],
            "in.py:28: fails:",
            "line 28 fails",
        ),
        (
            [
                "sch.split(sch.get_loops('B')[1], [None, 4])",
                "sch.compute_at('B', sch.get_loops('C')[0])",
                "sch.split(sch.get_loops('B')[1], [None, 8])",
            ],
            "in.py:27: lost-work",
            "line 28 works on a loop",
        ),
    ],
)
def test_it_says_what_it_cannot_repair(lint, steps, finding, refusal):
    status, said = lint(with_steps(*steps), "--fix", "-o", "out.py")
    assert (status, Path("out.py").exists()) == (1, False)
    assert finding in said and refusal in said


def test_a_wrong_result_is_not_written(tmp_path):
    text = with_steps("j = sch.get_loops('C')[1]", "sch.vectorize(j)", "sch.compute_at('B', j)")
    text = text.replace("T.reads(B[v_i, v_j])", "").replace("+ T.float32(1)", "+ B[v_i, 31 - v_j]")
    (tmp_path / "out.py").write_text("kept")
    with pytest.raises(ScheduleError, match=r"nothing was written.*are wrong"):
        write_checked(ScheduleFile(tmp_path / "in.py"), text, tmp_path / "out.py")
    assert (tmp_path / "out.py").read_text() == "kept"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (MODULE, [], "no function apply_trace(sch)"),
        ("def apply_trace(sch): pass", [], "defines no IRModule"),
        ("def apply_trace(sch:", [], "line 1: SyntaxError"),
        (with_steps("sch.get_block('nope')"), [], "line 26: ScheduleError"),
        (with_steps("sch.split(sch.get_loops('B')[0], [None, 0])"), [], "line 26: ValueError"),
        (with_steps("__import__('os').abort()"), [], "make the file run"),
        (OLDER, ["--fix"], "--fix and -o go together"),
        (OLDER, ["--fix", "-o", "in.py"], "would be lost"),
    ],
    ids=range(8),
)
def test_bad_input_gets_one_line(lint, text, options, message):
    status, said = lint(text, *options)
    assert (status, said.count("\n")) == (2, 1)
    assert message in said


def test_our_own_export_is_clean(lint):
    spec = "matmul:m=16,n=32,k=64,dtype=int8"
    tuner.tune(spec, trials=2, threads=1, db="t.db")
    tuner.export(spec, "x.py", name="mine", db="t.db")
    assert lint(Path("x.py").read_text()) == (0, "0 faults in in.py.\n")


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_scheduled_module_with_its_trace_gets_what_the_trace_shows(lint, is_faulty):
    example = import_file(ROOT / "examples/order_trace.py")
    sch = s_tir.Schedule(example.Module)
    if is_faulty:
        example.apply_trace(sch)
    else:
        sch.split(sch.get_loops("compute")[1], [None, 2])
        sch.compute_at("T_add", sch.get_loops("compute")[1])
        sch.unroll(sch.get_loops("T_add")[-1])
    text = f"{sch.mod.script()}\n{sch.trace}\n"
    status, printed = lint(text)
    assert status == is_faulty and "the module is already scheduled" in printed
    assert f"{int(is_faulty)} fault" in printed
    if is_faulty:
        lines = [n for n, line in enumerate(text.split("\n"), 1) if "sch.split" in line]
        lost = f"conv2d_nchw and throws away the split on line {lines[1]}, the split on line"
        assert f"{lost} {lines[2]} and the reorder" in printed
    assert lint(text, "--fix", "-o", "out.py")[0] == 1 and not Path("out.py").exists()


def test_an_older_file_without_a_schedule_is_converted(lint):
    assert lint(MODULE, "--fix", "-o", "out.py")[0] == 0
    converted = Path("out.py").read_text()
    assert "T.sblock(" in converted and "T.alloc_buffer(" not in converted
    assert "\nfrom tvm.script import tirx as T" in f"\n{converted}"
