"""Turns a session with any server into one that has our harness and knows its hardware."""

import functools
from dataclasses import dataclass

from search_spaces.cpu.hardware import ARCHITECTURES, host_architecture
from tuner.errors import InputError
from tuner.measure.remote.hardware import Hardware, describe
from tuner.measure.remote.harness import Harness
from tuner.measure.remote.linker import Linker
from tuner.measure.remote.session import RemoteError, Session
from tuner.system.compiler import find_compiler


@dataclass(frozen=True, eq=False)
class Connection:
    """A session that has our harness, with its device's hardware and linker."""

    harness: Harness
    hardware: Hardware
    linker: Linker

    @property
    def session(self) -> Session:
        return self.harness.session


def equip(session: Session, cc: str | None) -> Connection:
    """A server without LLVM cannot name its architecture, so each is tried until one loads."""
    told = session.function("target.llvm_get_system_triple")
    architectures = list(dict.fromkeys([host_architecture(), *ARCHITECTURES]))
    if told is not None:
        architectures = [str(session.call(told)).partition("-")[0]]
    refusals = []
    for architecture in architectures:
        try:
            linker = _linker(cc, architecture)
            harness = Harness(session, linker.harness())
        except InputError:
            if told is not None:
                raise
        except RemoteError as error:
            refusals.append(f"{architecture} ({error})")
        else:
            return Connection(harness, describe(harness, architecture), linker)
    if not refusals:
        _linker(cc, architectures[0]).harness()  # says what is wrong with the compiler
    raise InputError(
        f"the device cannot load a library for {' or '.join(refusals)}; "
        "give a C compiler for its CPU and system with --cc"
    )


@functools.cache
def _linker(cc: str | None, architecture: str) -> Linker:
    return Linker(find_compiler(cc, architecture))
