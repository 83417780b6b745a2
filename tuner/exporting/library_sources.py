"""The C that joins a CPU's kernels into a library: its header, its entry points and its memory."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm

from search_spaces import ir
from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.scratch import Scratch
from search_spaces.ir import PrimFunc
from search_spaces.ranges.kernel import SIZES
from search_spaces.sizes import SizeRange, is_ranged, largest
from tuner.errors import InputError
from tuner.exporting.arena import round_up
from tuner.exporting.c_arrays import WARNINGS, c_arrays, for_comment, size_formula, size_name
from tuner.exporting.call_plan import CallPlan, Place, TaskCall, size_of
from tuner.exporting.cpu_features import feature_bits
from tuner.exporting.job import Job
from tuner.exporting.program_check import function_name
from tuner.exporting.templating import render
from tuner.graph.task_graph import Graph, Tensor
from tuner.runtime.manifest import ALIGNMENT, ArraySpec, CacheSpec, CallStatus, Manifest, SizeSpec
from tuner.runtime.sources import runtime_source
from tuner.system.output import GENERATED


@dataclass(frozen=True)
class CallMemory:
    """The layout of one call's block of memory.

    Its `planned` bytes hold the arena, the state, and spare copies of the caller's arrays that an
    intrinsic needs aligned. `staged` has their offsets, by position among inputs and outputs.
    """

    planned: int
    staged: Mapping[int, int]
    scratch: Scratch

    @property
    def fixed(self) -> int:
        """All but each thread's scratch, with room to align the block."""
        return self.planned + self.scratch.shared + ALIGNMENT


def interface_values(job: Job, name: str) -> dict[str, Any]:
    """What every template of the library knows: its name, its sizes and its arrays."""
    sizes = _size_specs(job)
    inputs, outputs = c_arrays(job.workload.graph, ["context", *(size.name for size in sizes)])
    return {
        "name": name,
        "sizes": sizes,
        "inputs": inputs,
        "outputs": outputs,
        "caches": job.workload.graph.caches,
        "constants": [each for each in inputs if each.constant],
        "architecture": job.target.architecture,
        "warnings": " ".join(WARNINGS),
    }


@dataclass(frozen=True, eq=False)
class LibrarySources:
    """The files that are compiled beside a library's kernels."""

    job: Job
    name: str
    plan: CallPlan
    functions: Mapping[str, PrimFunc]
    scratch: Scratch

    def files(self) -> dict[str, bytes]:
        job, manifest = self.job, self._manifest()
        notes = [job.heading, *(" ".join(job.notes(i)) for i in range(len(job.trials)))]
        values = interface_values(job, self.name) | {
            "generated": GENERATED,
            "notes": list(map(for_comment, notes)),
            "statuses": list(CallStatus),
            "threads": manifest.threads,
            "feature_bits": feature_bits(cpu_of(job.target)),
            "functions": {name: _operand_types(func) for name, func in self.functions.items()},
            "takes_sizes": [name for name, func in self.functions.items() if SIZES in func.attrs],
            "plan": self.plan,
            "prepare_reads": manifest.prepare_reads,
            "memory": self._memory(),
            "packed_bytes": self.plan.state_bytes + ALIGNMENT,
            "weight_bytes": len(self.plan.weights),
            "alignment": ALIGNMENT,
        }
        texts = {
            "library.h": f"/* {GENERATED}. */\n{render('library.h', **values)}",
            "entry.c": render("entry.c", **values),
            "weights.s": render("weights.s", **values),
            **{file: runtime_source(file) for file in ("pool.c", "call.c")},
        }
        files = {file: text.encode() for file, text in texts.items()}
        return files | {"manifest.bin": manifest.to_bytes()}

    @cached_property
    def _graph(self) -> Graph:
        return self.job.workload.graph

    def _manifest(self) -> Manifest:
        graph, target, cpu = self._graph, self.job.target, cpu_of(self.job.target)
        read = (place for call in self.plan.prepare_calls for place in call.operands)
        return Manifest(
            symbol=self.name,
            inputs=_specs(graph.inputs),
            outputs=_specs(graph.outputs),
            bindable=tuple(graph.inputs.index(tensor) for tensor in graph.bindable),
            prepare_reads=tuple(sorted({at.index for at in read if at.region == "input"})),
            state_bytes=self.plan.state_bytes,
            target=target.key,
            architecture=cpu.architecture,
            cpu_flags=cpu.required_flags,
            threads=target.threads,
            sizes=_size_specs(self.job),
            caches=tuple(CacheSpec(**vars(cache)) for cache in graph.caches),
        )

    def _memory(self) -> CallMemory:
        graph, plan = self._graph, self.plan
        strict = self._read_aligned("prepare", plan.prepare_calls)
        strict |= self._read_aligned("kernel", plan.every_kernel_call)
        places = [Place("input", i) for i in range(len(graph.inputs))]
        places += [Place("output", i) for i in range(len(graph.outputs))]
        size, staged = plan.arena_bytes + plan.state_bytes, {}
        for position, tensor in enumerate((*graph.inputs, *graph.outputs)):
            if places[position] in strict:
                staged[position] = size
                size += round_up(largest(size_of(tensor)), ALIGNMENT)
        return CallMemory(size, staged, self.scratch)

    def _read_aligned(self, part: str, calls: Sequence[TaskCall]) -> set[Place]:
        """The operands of which one of these calls assumes more than an element's alignment."""
        return {
            place
            for call in calls
            for place, param in zip(
                call.operands, self.functions[function_name(part, call.task)].params, strict=False
            )
            if int(param.ty.data_alignment) > ir.bytes_per_element(ir.dtype_of(param))
        }


def _size_specs(job: Job) -> tuple[SizeSpec, ...]:
    named: dict[str, SizeRange] = {}
    for size in job.workload.ranges:
        if (other := named.setdefault(size_name(size), size)) is not size:
            raise InputError(
                f"the sizes {other.name} and {size.name} have one name in C; rename one with "
                f"--dim {shlex.quote(f'{size.name}=NEW')} --dim NEW={size.low}..{size.high}"
            )
    return tuple(SizeSpec(name, size.low, size.high) for name, size in named.items())


def _operand_types(func: PrimFunc) -> list[tuple[tuple[int, ...], Any]]:
    return [(ir.shape_of(param), tvm.DataType(ir.dtype_of(param))) for param in func.params]


def _specs(tensors: Sequence[Tensor]) -> tuple[ArraySpec, ...]:
    """A function may give two parameters one name, and a caller must be able to tell them apart."""
    specs: dict[str, ArraySpec] = {}
    for tensor in tensors:
        name = tensor.name
        while name in specs:
            name += "_"
        shape = tuple(size_formula(n) if is_ranged(n) else int(n) for n in tensor.shape)
        specs[name] = ArraySpec(name, shape, tensor.dtype)
    return tuple(specs.values())
