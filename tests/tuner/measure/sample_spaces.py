"""Spaces for a 48 x 40 x 32 matmul, one of which goes wrong on request."""

import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import Rejected, SearchSpace, ir


class Tiled(SearchSpace):
    name = "tiled"

    def schedule(self, builder, params):
        block = builder.get_sblock("stage0")
        if params.get("pack"):
            builder.cache_read(block, 1, "global")
            builder.transform_layout(block, ("read", 1), lambda k, j: (j // 8, k, j % 8))
        i, j, k = builder.get_loops(block)
        outer, inner = builder.split(j, [None, params["tile"]])
        builder.reorder(i, outer, k, inner)
        if params.get("parallel"):
            builder.parallel(i)
        builder.vectorize(inner)


class Faulty(SearchSpace):
    name = "faulty"

    def schedule(self, builder, params):
        fault = params["fault"]
        if fault == "killed once":
            if Path(params["marker"]).exists():
                return
            Path(params["marker"]).touch()
            os.kill(os.getpid(), 9)
        if fault in IN_PYTHON:
            IN_PYTHON[fault]()
            return
        schedule = builder.unchecked
        func = schedule.mod["main"]
        root = func.body.block
        body = IN_KERNEL[fault](root.body, func.params, params)
        func = func.with_body(s_tir.SBlockRealize([], True, ir.replace_block(root, body=body)))
        builder.unchecked = SimpleNamespace(mod={"main": func}, trace=schedule.trace)


def reject():
    raise Rejected("too many registers")


def chatter():
    print("noise")
    os.write(1, b"noise\n")
    os.write(2, b"noise\n")


def fill_memory():
    held = b"x" * 2**29
    time.sleep(600)
    return held


IN_PYTHON = {
    "raise": lambda: 1 / 0,
    "reject": reject,
    "print": chatter,
    "segfault in python": lambda: ctypes.string_at(0),
    "exit": lambda: sys.exit(3),
    "hang in python": lambda: time.sleep(600),
    "allocate": lambda: bytearray(2**60),
    "fill memory": fill_memory,
}


def call(name, *arguments):
    return tirx.Evaluate(tirx.call_extern("int32", name, *arguments))


def then(*statements):
    return lambda body, *_: tirx.SeqStmt([body, *statements])


def shortened(extent):
    def shorten(loop):
        cut = int(loop.extent) == extent
        return ir.replace_loop(loop, extent=loop.extent - 1) if cut else loop

    return lambda body, *_: tvm_ffi.structural_map(body, (tirx.For, shorten))


def stray_write(position, offset):
    def write(body, buffers, _):
        start = buffers[position].access_ptr("w", offset=offset)
        return tirx.SeqStmt([body, call("bzero", start, tirx.const(4, "int64"))])

    return write


def announce_and_hang(body, buffers, params):
    announce = call("mkdir", params["folder"], 0o700)
    return tirx.SeqStmt([body, announce, call("sleep", 600)])


def announce_and_pause(body, buffers, params):
    """Only the first call pauses, so that a test can break something while the kernel runs."""
    is_first = tirx.call_extern("int32", "mkdir", params["folder"], 0o700) == 0
    pause = tirx.SeqStmt([call("mkdir", "here", 0o700), call("sleep", 600)])
    return tirx.SeqStmt([body, tirx.IfThenElse(is_first, pause, None)])


def meet(body, buffers, params):
    is_alone = tirx.call_extern("int32", "access", params["other"], 0) != 0
    wait = tirx.While(is_alone, call("usleep", 1000))
    return tirx.SeqStmt([body, call("mkdir", params["own"], 0o700), wait])


def saturating(body, params, _):
    """Keeps one input's large elements from the sum, which no random input shows."""

    def clipped(load):
        return tirx.Min(load, tirx.const(8, "float32")) if load.source.same_as(params[0]) else load

    return tvm_ffi.structural_map(body, (tvm.ir.TensorLoad, clipped))


IN_KERNEL = {
    "saturate": saturating,
    "drop a term": shortened(32),
    "skip a column": shortened(40),
    "overrun": stray_write(2, 48 * 40),
    "change an input": stray_write(0, 5),
    "segfault": then(call("raise", 11)),
    "hang": then(call("sleep", 600)),
    "slow": then(call("usleep", 100_000)),
    "missing symbol": then(call("no_such_function")),
    "unbuildable": then(tirx.Evaluate(tirx.call_llvm_intrin("int32", "llvm.ctpop"))),
    "announce and pause": announce_and_pause,
    "meet": meet,
    "abort": then(call("abort")),
    "exit in kernel": then(call("exit", 3)),
    "killed in kernel": then(call("raise", 9)),
    "announce and hang": announce_and_hang,
}
