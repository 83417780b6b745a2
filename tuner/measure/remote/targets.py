"""Which CPU a device has, and whether it can run a target's code."""

from tvm import s_tir, te, tirx

from search_spaces.cpu.hardware import cpu_of, host_cpu, machine_cpu, missing_flags, with_caches
from search_spaces.cpu.target import CpuTarget
from search_spaces.ir import PrimFunc
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure.remote.connection import Connection
from tuner.measure.remote.hardware import Hardware
from tuner.system.faults import Fault
from tuner.system.limits import Limits

_FIX = "give the device's own CPU with --target"
_PROBE_LENGTH = 64


def own_target(hardware: Hardware, asked: Target, *, is_host: bool) -> CpuTarget:
    """`host` is the device's CPU or, where its server cannot name that, ours if it would run."""
    cpu = cpu_of(asked)
    if is_host and hardware.cpu_name is not None:
        cpu = machine_cpu(hardware.architecture, hardware.cpu_name, hardware.flags)
    elif is_host and (reason := _obstacle(hardware, CpuTarget(host_cpu(), asked.threads))):
        raise InputError(
            f"the server does not name its CPU, and {reason}; {_FIX}, such as --target cortex-a76"
        )
    return CpuTarget(with_caches(cpu, hardware.caches), asked.threads)


def require_features(hardware: Hardware, target: Target) -> None:
    if reason := _obstacle(hardware, target):
        raise InputError(f"{reason}; {'leave --target out' if hardware.cpu_name else _FIX}")


def require_probe_runs(connection: Connection, target: Target, limits: Limits) -> None:
    """A list of flags may be missing, or be that of the machine under an emulator."""
    harness = connection.harness
    probe = harness.load(connection.linker(target, "probe", _probe()), "probe")
    arrays = [harness.create((_PROBE_LENGTH,), "float32") for _ in range(2)]
    try:
        harness.run(probe, arrays, 1, limits.least_run)
    except Fault as fault:
        raise InputError(
            f"the device cannot run {target.key}: a test kernel {fault}; {_FIX}"
        ) from None


def _obstacle(hardware: Hardware, target: Target) -> str | None:
    if target.architecture != hardware.architecture:
        return f"the device is {hardware.architecture}, so it cannot run {target.key}"
    if missing := missing_flags(cpu_of(target), hardware.flags):
        return f"the device lacks {', '.join(missing)}, so it cannot run {target.key}"
    return None


def _probe() -> PrimFunc:
    """Multiplies and adds in the widest vectors that the target has."""
    x = te.placeholder((_PROBE_LENGTH,), name="x")
    y = te.compute(x.shape, lambda i: x[i] * x[i] + tirx.const(1.0, "float32"), name="y")
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.vectorize(*schedule.get_loops(schedule.get_sblock("y")))
    return schedule.mod["main"]
