"""`tuner serve`."""

import os
import socket
import sys
from typing import Annotated

import typer

from tuner.errors import InputError
from tuner.measure.remote.address import Endpoint, is_key, parse_endpoint


def serve(
    host: Annotated[str, typer.Option("--host", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, help="0 takes any free port.")
    ] = 9090,
    tracker: Annotated[
        str | None, typer.Option("--tracker", metavar="HOST:PORT", help="A TVM tracker to join.")
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", help="The tracker's name for this kind of device.")
    ] = None,
) -> None:
    """Offer this machine as a device to `tuner tune --device rpc://HOST:PORT`."""
    tracker_at = _tracker(tracker, key)
    with _listen(host, port) as listener:
        here = Endpoint(*listener.getsockname()[:2])
        if here.is_loopback and tracker_at and not _is_this_machine(tracker_at):
            raise InputError(
                f"the clients of the tracker at {tracker_at} could not reach {here}; "
                "give this machine's address on their network with --host"
            )
        if not here.is_loopback:
            typer.echo(
                f"Warning: RPC runs any uploaded code, with no password. Whoever can reach {here} "
                "can run programs as this user. An SSH tunnel to 127.0.0.1 is safer.",
                err=True,
            )
        # Its idle threads would spin, and take the cores from the first kernels.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            from tuner.measure.remote.registration import Registration
            from tuner.measure.remote.server import RpcServer

            offered = None if here.host in ("0.0.0.0", "::") else here.host
            registration = None
            if tracker_at and key:
                registration = Registration(tracker_at, key, offered, here.port)
            server = RpcServer(listener, key or "", registration)
            typer.echo(f"Serving on rpc://{here}")
            server.serve_forever()
        except KeyboardInterrupt:
            sys.exit(130)


def _tracker(text: str | None, key: str | None) -> Endpoint | None:
    if key is not None and not is_key(key):
        raise InputError(f"--key {key!r} is not one word; give one such as pi5")
    if text is None:
        return None
    if (endpoint := parse_endpoint(text.removeprefix("tracker://"))) is None:
        raise InputError(f"--tracker {text!r} is not an address; write HOST:PORT")
    if key is None:
        raise InputError("--tracker needs a name for this kind of device; add one, as in --key pi5")
    return endpoint


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise InputError(
            f"cannot listen on {Endpoint(host, port)} ({reason}); give another --host or --port"
        ) from None


def _is_this_machine(endpoint: Endpoint) -> bool:
    return endpoint.is_loopback or endpoint.host == socket.gethostname()
