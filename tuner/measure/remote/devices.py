"""From rpc:// and tracker:// addresses to devices."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence

from tuner.errors import InputError
from tuner.measure.device import Compiler, Device
from tuner.measure.options import DeviceOptions
from tuner.measure.remote.address import parse_address
from tuner.measure.remote.connection import Connection
from tuner.measure.remote.device import Fleet, RemoteDevice
from tuner.measure.remote.link import Link
from tuner.measure.remote.output_checker import Judge
from tuner.measure.remote.sources import source_of

#: Once one device is ours, the run starts after this long. The others join when they are free.
_SECONDS_FOR_STRAGGLERS = 3.0


def open_remote_devices(
    texts: Sequence[str], options: DeviceOptions, *, compiler: Compiler | None = None
) -> list[Device]:
    """A device for each rpc:// address, and for each server that a tracker has under the key.

    Waits until at least one is free. Raises InputError if an address cannot be used, or if the
    devices are not alike.

    `compiler(target, name, function)` replaces the build for a CPU. It returns the bytes of a
    shared library for the device, or of one position-independent object file, which defines

        int __tvm_ffi_NAME(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result)

    where NAME is `name` (`kernel` or `prepare`). Each argument is 16 bytes, and its last 8 point to
    a DLTensor, whose first field points to the array: contiguous, and aligned to 64 bytes. So in C,
    array i is `**(void ***)((char *)arguments + 16 * i + 8)`. The function returns 0. To fail, it
    calls `abort` or `exit` (a `crash`), or `TVMFFIErrorSetRaisedFromCStr(kind, message)` and then
    returns -1 (a `run_error`). Link with `-Wl,-z,now`, so that a missing function is a
    `build_error`. Calls are timed in seconds, and the target is taken to be runnable.
    """
    sources = [source_of(address) for address in dict.fromkeys(map(parse_address, texts))]
    counts = [source.count() for source in sources]
    with contextlib.ExitStack() as on_error:
        groups = []
        for source, count in zip(sources, counts, strict=True):
            groups.append([Link(source, options.cc, options.limits) for _ in range(count)])
            for link in groups[-1]:
                on_error.callback(link.close)
        found = _first_connections(groups)
        first = _require_alike(found)
        on_error.pop_all()
    name, judge = options.name or first.hardware.name, Judge(options.limits)
    fleet = Fleet(name, first.hardware, compiler or first.linker, judge, options.limits)
    links = [link for group in groups for link in group]
    for link in links:
        link.hardware = first.hardware
    return [RemoteDevice(link, fleet, is_first=link is next(iter(found))) for link in links]


def _first_connections(groups: Sequence[Sequence[Link]]) -> dict[Link, Connection]:
    links = [link for group in groups for link in group]
    found: dict[Link, Connection] = {}
    start_by = math.inf
    while True:
        found |= {link: connection for link in links if (connection := link.connection)}
        for group in groups:
            if all(link.refusal and link not in found for link in group):
                raise InputError(f"{group[0].source.address}: {group[0].refusal}")
        if len(found) == len(links) or time.monotonic() > start_by:
            return {link: found[link] for link in links if link in found}
        if found:
            start_by = min(start_by, time.monotonic() + _SECONDS_FOR_STRAGGLERS)
        elif not links[0].is_worth_waiting_for():
            raise InputError(links[0].giving_up)
        time.sleep(0.01)


def _require_alike(found: Mapping[Link, Connection]) -> Connection:
    (first_link, first), *others = found.items()
    for link, other in others:
        if other.hardware != first.hardware:
            raise InputError(
                "the devices are not alike, so their times cannot be compared: "
                f"{first_link.source.address} has {first.hardware.name} and {link.source.address} "
                f"has {other.hardware.name}; tune each kind in a run of its own"
            )
    return first
