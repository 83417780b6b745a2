"""`tuner serve`, as TVM's own client and the shell see it."""

import signal
import socket
import struct

import numpy as np
import psutil
import pytest
import tvm
import tvm.rpc
import typer
from tvm import te, tirx
from typer.testing import CliRunner

from tuner.cli import serve
from tuner.errors import InputError
from tuner.measure.remote.session import MAGIC


def remote_function(session, func, folder):
    tvm.tirx.build(func, "llvm").export_library(str(folder / "library.so"))
    session.upload(str(folder / "library.so"))
    return session.load_module("library.so")["main"]


def calling(name, argument):
    call = tirx.Evaluate(tirx.call_extern("int32", name, argument))
    return tirx.PrimFunc([], call).with_attr("global_symbol", "main")


def assert_it_serves(server, folder):
    session = tvm.rpc.connect("127.0.0.1", server.port)
    x = te.placeholder((4,))
    add_one = te.create_prim_func([x, te.compute((4,), lambda i: x[i] + 1)])
    arrays = [tvm.runtime.tensor(np.arange(4, dtype="float32"), session.cpu()) for _ in range(2)]
    remote_function(session, add_one, folder)(*arrays)
    assert arrays[1].numpy().tolist() == [1, 2, 3, 4]
    session.get_function("CloseRPCConnection")()


@pytest.mark.parametrize(("name", "argument"), [("raise", 11), ("sleep", 600)])
def test_it_outlives_a_stock_clients_crash_or_hang(ours, tmp_path, name, argument):
    session = tvm.rpc.connect("127.0.0.1", ours.port, session_timeout=600 if name == "raise" else 3)
    with pytest.raises(RuntimeError):
        remote_function(session, calling(name, argument), tmp_path)()
    assert_it_serves(ours, tmp_path)


def test_callers_that_are_no_clients_hold_up_no_one(ours, tmp_path):
    callers = [socket.create_connection(("127.0.0.1", ours.port)) for _ in range(4)]
    callers[0].sendall(b"GET / HTTP/1.1\r\n\r\n")
    callers[1].sendall(struct.pack("<ii", MAGIC, 2**30))
    callers[2].sendall(struct.pack("<ii", MAGIC, 20) + b"client")
    assert_it_serves(ours, tmp_path)
    for caller in callers:
        caller.close()


def test_it_listens_on_loopback_and_stops_without_a_trace(lab, until):
    server = lab.ours()
    (listening,) = psutil.Process(server.process.pid).net_connections("tcp")
    assert listening.laddr.ip == "127.0.0.1"
    session = tvm.rpc.connect("127.0.0.1", server.port)
    session.upload(bytearray(b"data"), "file")
    family = server.family()
    assert len(family) == 2 and list(server.folder.iterdir())
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 130
    assert not any(member.is_running() for member in family)
    assert not list(server.folder.iterdir())
    assert server.log.read_text() == f"Serving on {server.url}\n"


@pytest.fixture
def run_serve(monkeypatch):
    """The command up to the point at which it would serve."""
    monkeypatch.setattr("tuner.measure.remote.server.RpcServer.serve_forever", lambda _: None)
    app = typer.Typer()
    app.command()(serve.serve)
    return lambda *words: CliRunner().invoke(app, words, catch_exceptions=False)


def test_any_other_host_gets_a_warning(run_serve, monkeypatch):
    assert "Warning" not in run_serve("--port", "0").output
    # The test itself must not listen beyond loopback.
    monkeypatch.setattr(serve.Endpoint, "is_loopback", False)
    assert "RPC runs any uploaded code" in run_serve("--port", "0").stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("--tracker 127.0.0.1:9190", "add one, as in --key"),
        ("--tracker 127.0.0.1 --key pi", "write HOST:PORT"),
        ("--key=", "is not one word"),
        ("--port {port}", "address already in use"),
    ],
)
def test_bad_options_are_refused(run_serve, ours, words, text):
    with pytest.raises(InputError, match=text):
        run_serve(*words.format(port=ours.port).split())
