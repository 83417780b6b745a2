"""From rpc:// and tracker:// addresses to devices."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from tuner.errors import InputError
from tuner.measure.device import Compiler, Device
from tuner.measure.options import DeviceOptions
from tuner.measure.remote.address import parse_address
from tuner.measure.remote.connection import Connection
from tuner.measure.remote.device import RemoteCpu, RemoteDevice, SharedState
from tuner.measure.remote.link import Link
from tuner.measure.remote.output_checker import OutputChecker
from tuner.measure.remote.sources import source_of

#: Once one device is ours, the run starts after this long. The others join when they are free.
_SECONDS_FOR_STRAGGLERS = 3.0


def open_remote_cpus(texts: Sequence[str], options: DeviceOptions) -> list[Device]:
    """A device for each rpc:// address, and for each server that a tracker has under the key.

    Waits until at least one is free. Raises InputError if an address cannot be used, or if the
    devices are not alike.
    """
    with _connecting(texts, options) as (links, first_link, first):
        shared = _shared_state(first, first.hardware.name, first.linker, options)
        return [RemoteCpu(link, shared, is_first=link is first_link) for link in links]


def open_remote_drivers(
    texts: Sequence[str],
    options: DeviceOptions,
    build_driver: Callable[[tuple[str, ...]], Compiler],
    name_suffix: str,
) -> list[Device]:
    """The same for accelerators. `build_driver` gets the C compiler that the servers need."""
    with _connecting(texts, options) as (links, _, first):
        compiler = build_driver(first.linker.command)
        shared = _shared_state(first, first.hardware.name + name_suffix, compiler, options)
        return [RemoteDevice(link, shared) for link in links]


def _shared_state(
    first: Connection, name: str, compiler: Compiler, options: DeviceOptions
) -> SharedState:
    checker = OutputChecker(options.limits)
    return SharedState(options.name or name, first.hardware, compiler, checker, options.limits)


@contextlib.contextmanager
def _connecting(
    texts: Sequence[str], options: DeviceOptions
) -> Iterator[tuple[list[Link], Link, Connection]]:
    """All the links, and the first that is connected. An error closes them."""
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
        links = [link for group in groups for link in group]
        for link in links:
            link.hardware = first.hardware
        yield links, next(iter(found)), first
        on_error.pop_all()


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
