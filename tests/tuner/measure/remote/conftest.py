"""Real servers, trackers and an unreliable network, all on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tvm
import tvm_ffi

from tuner.measure.measurer import open_measurer
from tuner.measure.options import DeviceOptions
from tuner.measure.remote.address import Endpoint
from tuner.measure.remote.channel import Lost
from tuner.measure.remote.tracker import Tracker
from tuner.system.limits import Limits, Stop

HERE = Path(__file__).parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Service:
    """A process of ours that listens on `port`, with whatever it starts."""

    def __init__(self, words, port, folder):
        self.port, self.url = port, f"rpc://127.0.0.1:{port}"
        self.folder = folder
        folder.mkdir(exist_ok=True)
        with (folder.parent / f"{folder.name}.log").open("w") as log:
            self.log = Path(log.name)
            self.process = subprocess.Popen(
                [str(word) for word in words],
                cwd=folder,
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": str(folder)},
                start_new_session=True,
            )

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]
        return []

    def is_listening(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = [each for member in self.family() for each in member.net_connections("tcp")]
            return any(s.status == "LISTEN" and s.laddr.port == self.port for s in sockets)

    def signal(self, number):
        for member in self.family() if self.process.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait(60)


class Lab:
    def __init__(self, folder, minimal_program):
        self.folder, self.started, self._minimal = folder, [], minimal_program

    def start(self, words, port):
        """`words` may hold the port as `{port}`."""
        port = port or free_port()
        words = [str(word).replace("{port}", str(port)) for word in words]
        self.started.append(service := Service(words, port, self.folder / str(port)))
        wait_until(service.is_listening)
        return service

    def ours(self, *options, port=None):
        command = [sys.executable, "-c", "from tuner.cli.main import main; main()", "serve"]
        service = self.start([*command, "--port", "{port}", *options], port)
        wait_until(lambda: "Serving on" in service.log.read_text())
        return service

    def stock(self, *options, port=None, module="rpc_server"):
        port = port or free_port()
        place = ["--host", "127.0.0.1", "--port", port, "--port-end", port + 1]
        return self.start([sys.executable, "-m", f"tvm.exec.{module}", *place, *options], port)

    def minimal(self, *, port=None, launcher=()):
        return self.start([*launcher, self._minimal, "{port}"], port)

    def tracker(self, port=None):
        service = self.stock(port=port, module="rpc_tracker")
        service.url = f"tracker://127.0.0.1:{service.port}/board"
        service.joining = ["--tracker", f"127.0.0.1:{service.port}", "--key", "board"]
        service.has = lambda count: wait_until(lambda: servers_at(service.port) == count)
        return service

    def close(self):
        for service in self.started:
            service.kill()


def servers_at(port):
    with contextlib.suppress(Lost), Tracker(Endpoint("127.0.0.1", port), 30, Stop()) as tracker:
        return tracker.census().servers["board"]


class Network:
    """Relays to a server. Each entry of `cuts` drops one connection after that many bytes."""

    def __init__(self, port):
        self.port, self.cuts, self.uploaded, self._open = port, [], [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"rpc://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_now(self):
        for end in self._open:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_now()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self.port))
                self._open += [client, server]
                self.uploaded.append(0)
                limit = self.cuts.pop(0) if self.cuts else float("inf")
                for way in ((client, server, len(self.uploaded) - 1, limit), (server, client)):
                    way[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=way, daemon=True).start()

    def _copy(self, source, sink, number=None, limit=None):
        with contextlib.suppress(OSError):
            while data := source.recv(2**14):
                if number is not None:
                    self.uploaded[number] += len(data)
                    if self.uploaded[number] > limit:
                        break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="session")
def minimal_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("minimal") / "server"
    ffi = Path(tvm_ffi.__file__).parent
    command = ["cc", HERE / "minimal_server.c", "-o", program, f"-I{ffi / 'include'}"]
    for folder in (ffi / "lib", Path(tvm.__file__).parent / "lib"):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-Wl,--no-as-needed", "-ltvm_ffi", "-ltvm_runtime"], check=True)
    return program


@pytest.fixture
def lab(tmp_path_factory, minimal_program):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"), minimal_program)) as lab:
        yield lab


@pytest.fixture(scope="session")
def standing_lab(tmp_path_factory, minimal_program):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"), minimal_program)) as lab:
        yield lab


@pytest.fixture(scope="session")
def ours(standing_lab):
    return standing_lab.ours()


@pytest.fixture(scope="session")
def stock(standing_lab):
    return standing_lab.stock()


@pytest.fixture(scope="session")
def minimal(standing_lab):
    return standing_lab.minimal()


@pytest.fixture
def network_to():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(Network(server.port)))


@pytest.fixture
def connect():
    """Opens a measurer on servers. Keywords that name no option of its are limits."""
    with contextlib.ExitStack() as stack:

        def open_on(*servers, target=None, threads=1, name=None, cc=None, **limits):
            options = DeviceOptions(Limits(**limits), name=name, cc=cc)
            urls = [getattr(server, "url", server) for server in servers]
            measurer = open_measurer(
                target=target, devices=urls, threads=threads, seed=0, options=options
            )
            return stack.enter_context(measurer)

        yield open_on


@pytest.fixture(scope="session")
def until():
    return wait_until


@pytest.fixture
def unused_port():
    return free_port()


@pytest.fixture(scope="session")
def measure(task):
    def in_order(measurer, *points, task=task, **options):
        return sorted(measurer.measure(task, points, **options), key=lambda each: each.index)

    return in_order


@pytest.fixture(scope="session")
def statuses(measure):
    return lambda *arguments, **options: [each.status for each in measure(*arguments, **options)]
