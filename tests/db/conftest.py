import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from db import open_store
from db.records import Scope, SourceRecord, TrialRecord, WorkloadRecord

PASSWORD = "hunter2-secret"


class PostgresServer:
    """A real server in a temporary folder, listening on loopback only."""

    password = PASSWORD

    def __init__(self, programs, folder):
        self.programs, self.folder = programs, folder
        self.names = (f"test{n}" for n in itertools.count())
        # PostgreSQL refuses to run as root.
        self.identity = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}
        if self.identity:
            shutil.chown(folder, "nobody")
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        options = "-D data -U tuner -A md5 --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [programs / "initdb", *options.split()],
            cwd=folder,
            check=True,
            stdout=subprocess.DEVNULL,
            **self.identity,
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def url(self, name):
        return f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def start(self):
        import psycopg

        options = f"-D data -h 127.0.0.1 -p {self.port} -F -c unix_socket_directories="
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [self.programs / "postgres", *options.split(), "-c", "timezone=Asia/Tokyo"],
                cwd=self.folder,
                stderr=log,
                **self.identity,
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return self.execute("postgres", "SELECT 1")
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start: {(self.folder / 'log').read_text()}")

    def stop(self):
        """An immediate shutdown: the next start has to recover, as after a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def execute(self, name, statement):
        import psycopg

        with psycopg.connect(self.url(name), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = next(self.names)
        self.execute("postgres", f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture(scope="session")
def postgres():
    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        missing("no PostgreSQL server: apt-get install postgresql")
    try:
        import psycopg  # noqa: F401
    except ImportError:
        missing("no PostgreSQL driver: pip install '.[postgres]'")
    with tempfile.TemporaryDirectory(prefix="tuner-postgres-") as folder:
        server = PostgresServer(Path(initdb).resolve().parent, Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def new_location(request, tmp_path):
    files = (tmp_path / f"{n}.db" for n in itertools.count())

    def make(engine):
        if engine == "sqlite":
            return str(next(files))
        return request.getfixturevalue("postgres").new_database()

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, new_location):
    """An empty database on each engine in turn."""
    return new_location(request.param)


class Tuning:
    """A store with one source and one run, and short ways to fill it."""

    scope = Scope("mm64", "x86_64 znver3", "box", 1)
    task = WorkloadRecord("mm64", "matmul 64", 2_000_000, "matmul", (64, 64, 64))
    other_task = WorkloadRecord("mm32", "matmul 32", 250_000, "matmul", (32, 32, 32))

    def __init__(self, location):
        self.location = location
        self.store = open_store(location, create=True)
        self.store.add_source(
            SourceRecord("net", "net.onnx", ((self.task, 3), (self.other_task, 1)))
        )
        self.run = self.start_run()
        self.tiles = itertools.count(1)

    def start_run(self):
        return self.store.start_run(
            sources=["net"],
            target=self.scope.target,
            device=self.scope.device,
            threads=1,
            search="guided",
            seed=7,
            versions={"tvm": "0.27"},
        )

    def add(self, *timings, scope=scope, **changes):
        fields = {
            "space": "tiles",
            "space_version": "1",
            "params": {"tile": next(self.tiles)},
            "status": "ok",
            "checked": True,
            "trace": "[]",
            "timings": timings,
        }
        return self.store.add_trial(self.run, scope, TrialRecord(**fields | changes))

    def compare(self, *trials_and_times):
        timings = {trial.id: [seconds] * 3 for trial, seconds in trials_and_times}
        self.store.add_comparison(self.run, self.scope, timings, min(timings, key=timings.get))

    def claim(self, run=None, **params):
        return self.store.claim(run or self.run, self.scope, "tiles", "1", params)

    def best(self):
        return self.store.best(self.scope)

    def stored(self, **options):
        return self.store.trials(self.scope, "tiles", "1", **options)

    def sql(self, query):
        with self.store.backend.query(query) as answer:
            return [tuple(row) for row in answer.rows]


@pytest.fixture
def tuning_at():
    opened = []

    def make(location):
        opened.append(Tuning(location))
        return opened[-1]

    yield make
    for tuning in opened:
        tuning.store.close()


@pytest.fixture
def tuning(location, tuning_at):
    return tuning_at(location)
