"""Servers, trackers and networks that fail. No such fault is ever a candidate's."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm.rpc

from tuner.errors import InputError
from tuner.measure.remote import link
from tuner.measure.remote.harness import Harness
from tuner.system.faults import DeviceLost


@pytest.fixture
def while_running(statuses, faulty, tiled, tmp_path, until):
    """Does something while a kernel runs whose first call never ends. Gives the statuses."""

    def run(measurer, action):
        marker = tmp_path / "running"
        points = [faulty("announce and pause", folder=str(marker)), tiled(4), tiled(8)]
        with ThreadPoolExecutor(1) as thread:
            batch = thread.submit(statuses, measurer, *points)
            until(lambda: marker.exists() or batch.done())
            action()
            return batch.result()

    return run


@pytest.fixture(autouse=True)
def quick_to_tell(monkeypatch):
    monkeypatch.setattr(link, "_SECONDS_BEFORE_TELLING", 0.2)


def test_a_killed_server_is_waited_for_until_it_is_back(lab, connect, while_running, caplog, until):
    server = lab.minimal()

    def restart():
        server.kill()
        until(lambda: f"Waiting up to 300 s for {server.url}: cannot connect" in caplog.text)
        lab.minimal(port=server.port)

    assert while_running(connect(server, least_run=300, patience=300), restart) == ["ok"] * 3


def test_a_server_that_stays_away_ends_the_run_with_the_reason(lab, connect, while_running):
    server = lab.minimal()
    measurer = connect(server, least_run=300, patience=2)
    with pytest.raises(DeviceLost, match=f"gave up on {server.url} after 2 s: cannot connect"):
        while_running(measurer, server.kill)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_work_moves_to_the_other_device(lab, connect, while_running, statuses, tiled, until, blow):
    servers = [lab.minimal(), lab.minimal()]
    measurer = connect(*servers, least_run=300, patience=600, silence=2)

    def hit_the_busy_one():
        # The kernel's mark is a relative path, so it lies in the folder of the server that runs it.
        until(lambda: [each for each in servers if (each.folder / "here").exists()])[0].signal(blow)

    assert while_running(measurer, hit_the_busy_one) == ["ok"] * 3
    assert statuses(measurer, tiled(2), tiled(5)) == ["ok"] * 2


def test_a_hung_session_is_replaced(ours, connect, while_running, caplog):
    measurer = connect(ours, least_run=300, silence=2)
    assert while_running(measurer, lambda: ours.family()[-1].suspend()) == ["ok"] * 3
    assert f"Lost {ours.url} (no answer for 2 s)" in caplog.text


def test_a_connection_cut_while_a_kernel_runs(ours, network_to, connect, while_running):
    network = network_to(ours)
    assert while_running(connect(network, least_run=300), network.cut_now) == ["ok"] * 3


def test_connections_cut_in_mid_upload(ours, network_to, connect, statuses, tiled):
    network = network_to(ours)
    with connect(network) as measurer:
        assert statuses(measurer, tiled(8, pack=True)) == ["ok"]
    whole = network.uploaded.pop()
    network.cuts = [whole * tenths // 10 for tenths in (1, 5, 6, 7, 8)]
    assert statuses(connect(network), tiled(8, pack=True), tiled(4)) == ["ok"] * 2
    assert len(network.uploaded) == 6


def test_a_network_that_always_cuts_is_given_up(ours, network_to, connect, statuses, tiled):
    network = network_to(ours)
    measurer = connect(network)
    network.cuts = [network.uploaded[0]] * 100
    network.cut_now()
    with pytest.raises(DeviceLost, match="after 6 lost connections"):
        statuses(measurer, tiled(8))


def test_another_kind_of_device_at_the_address_is_not_used(lab, connect, statuses, tiled):
    if len(cpus := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    server = lab.minimal()
    measurer = connect(server, patience=3)
    server.kill()
    lab.minimal(port=server.port, launcher=["taskset", "-c", min(cpus)])
    with pytest.raises(DeviceLost, match="another kind of device answers there now"):
        statuses(measurer, tiled(8))


def test_the_end_of_the_time_leaves_a_stock_server_serving(
    stock, connect, statuses, faulty, tiled, tmp_path, until
):
    hanging = faulty("announce and hang", folder=str(tmp_path / "running"))
    with connect(stock, least_run=300) as measurer, ThreadPoolExecutor(1) as thread:
        batch = thread.submit(statuses, measurer, hanging)
        until((tmp_path / "running").exists)
        measurer._session.close()
        assert batch.result() == []
    assert statuses(connect(stock), tiled(8)) == ["ok"]


@pytest.mark.parametrize("kind", ["ours", "minimal"])
def test_queueing_does_not_count_as_running(
    request, kind, connect, statuses, tiled, skip_time, monkeypatch
):
    server, everyone_has_run = request.getfixturevalue(kind), threading.Barrier(3)
    equip, run, limits = link.equip, Harness.run, []

    def after_a_long_queue(*arguments):
        skip_time(1000)
        return equip(*arguments)

    def noting_the_limit(harness, function, arrays, calls, limit):
        limits.append(limit)
        return run(harness, function, arrays, calls, limit)

    monkeypatch.setattr(link, "equip", after_a_long_queue)
    monkeypatch.setattr(Harness, "run", noting_the_limit)
    for name in ("LEASE_SECONDS", "BLIND_LEASE_SECONDS"):
        monkeypatch.setattr(link, name, 0.5)

    def client(_):
        with connect(server, least_run=300, patience=10**6) as measurer:
            found = statuses(measurer, tiled(8), tiled(4), best=1e-3)
            everyone_has_run.wait(300)
            return found + statuses(measurer, tiled(2), best=1e-3)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(client, range(3))) == [["ok"] * 3] * 3
    assert min(limits) >= 300


def test_a_device_that_is_never_free(ours, connect, caplog):
    holder = tvm.rpc.connect("127.0.0.1", ours.port)
    with pytest.raises(InputError, match="after 1 s: it is busy with another client"):
        connect(ours, patience=1)
    assert f"Waiting up to 1 s for {ours.url}: it is busy" in caplog.text
    holder.get_function("CloseRPCConnection")()


def test_nothing_at_the_address(connect, unused_port):
    with pytest.raises(InputError, match=r"cannot connect to .*refused.*check the address"):
        connect(f"rpc://127.0.0.1:{unused_port}", patience=600)
    with pytest.raises(InputError, match=r"cannot connect to .*check the tracker's address"):
        connect(f"tracker://127.0.0.1:{unused_port}/board", patience=600)


def test_one_bad_address_among_good_ones_is_refused(ours, connect, unused_port):
    with pytest.raises(InputError, match=f"127.0.0.1:{unused_port}"):
        connect(ours, f"rpc://127.0.0.1:{unused_port}")


def test_something_else_at_the_address(connect):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:

        def answer():
            for _ in range(3):
                with listener.accept()[0] as client:
                    client.recv(100)
                    client.sendall(b"HTTP/1.1 400 Bad Request\r\n")

        thread.submit(answer)
        with pytest.raises(InputError, match="it is not an RPC server"):
            connect(f"rpc://127.0.0.1:{listener.getsockname()[1]}")
