import pytest
from tvm import te

from search_spaces.cpu import cpuinfo
from search_spaces.cpu.hardware import cluster_name, host_cpu, machine_cpu, parse_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import TargetError


@pytest.mark.parametrize(
    ("text", "key", "vector_bytes", "registers"),
    [
        (" Skylake-AVX512 ", "x86_64 skylake-avx512", 64, 32),
        ("haswell", "x86_64 haswell", 32, 16),
        ("x86_64 skylake-avx512 -avx512f", "x86_64 skylake-avx512 -avx512f", 32, 16),
        ('{"kind": "llvm", "mtriple": "aarch64-linux-gnu"}', "aarch64 generic", 16, 32),
    ],
)
def test_facts_come_from_the_name(text, key, vector_bytes, registers):
    cpu = parse_cpu(text)
    assert (cpu.key, cpu.vector_bytes, cpu.registers) == (key, vector_bytes, registers)


def test_the_host_is_stored_resolved_and_its_key_reads_back():
    assert "host" not in host_cpu().key
    assert parse_cpu(host_cpu().key) == parse_cpu("HOST") == host_cpu()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("znver33", "did you mean znver3"),
        ("llvm -mcpu=haswell", "give host"),
        ("haswell +avx9", "no feature"),
        ('{"kind": "cuda"}', "not llvm"),
        ('{"kind": "llvm", "cpu": "haswell"}', "has the key 'cpu'"),
        ('{"kind": "llvm"', "not valid JSON"),
    ],
)
def test_a_mistyped_target_is_never_taken_as_generic(text, message):
    with pytest.raises(TargetError, match=message):
        parse_cpu(text)


def board_with_two_clusters(path):
    """Two Cortex-A55 and two Cortex-A76."""
    if path == "/proc/cpuinfo":
        parts = enumerate(["0xd05", "0xd05", "0xd0b", "0xd0b"])
        return "".join(f"processor\t: {n}\nCPU part\t: {part}\n\n" for n, part in parts)
    is_big = "cpu2" in path or "cpu3" in path
    return ("1024" if is_big else "414") if path.endswith("cpu_capacity") else ""


@pytest.mark.parametrize(
    ("cpus", "name", "biggest"),
    [([0, 1], "cortex-a55", 0), ([2, 3], "cortex-a76", 2), ([1, 3], None, 3)],
)
def test_a_process_that_is_kept_to_a_cluster_gets_that_clusters_cpu(cpus, name, biggest):
    assert cluster_name(cpus, board_with_two_clusters) == name
    assert cpuinfo.biggest_cpu(cpus, board_with_two_clusters) == biggest
    assert len(cpuinfo.own_clusters(cpus, board_with_two_clusters)) == (name is not None)


@pytest.mark.parametrize(
    ("isa", "has_vectors"), [("rv64imafdc_zicsr_svpbmt", False), ("rv64gcv_zba", True), ("", False)]
)
def test_an_unnamed_riscv_cpu_has_the_features_of_its_isa_line(isa, has_vectors):
    cpu = machine_cpu("riscv64", "generic", cpuinfo.CpuInfo(lambda _: f"isa\t\t: {isa}").flags)
    assert ("v" in cpu.features) == has_vectors and parse_cpu(cpu.key) == cpu
    x = te.placeholder((1,))
    square = te.create_prim_func([x, te.compute((1,), lambda i: x[i] * x[i])])
    assembly = CpuTarget(cpu, 1).build({"square": square}).inspect_source("asm")
    assert "fmul.s" in assembly and "__mulsf3" not in assembly
