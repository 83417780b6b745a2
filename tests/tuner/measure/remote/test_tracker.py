"""A stock tracker, with one server of ours and one stock server under the same key."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tvm.rpc

from tuner.errors import InputError
from tuner.measure.remote import link

pytest.importorskip("tornado")


@pytest.fixture(scope="module")
def farm(standing_lab):
    tracker = standing_lab.tracker()
    with ThreadPoolExecutor(2) as threads:
        starts = standing_lab.ours, standing_lab.stock
        ours, stock = threads.map(lambda start: start(*tracker.joining), starts)
    tracker.has(2)
    farm = SimpleNamespace(tracker=tracker, ours=ours, stock=stock, url=tracker.url)
    yield farm
    for service in (farm.tracker, ours, stock):
        service.kill()


def test_the_servers_of_a_key_measure_at_once(farm, ours, connect, statuses, faulty, tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    points = faulty("meet", own=first, other=second), faulty("meet", own=second, other=first)
    measurer = connect(farm, least_run=30)
    assert statuses(measurer, *points) == ["ok", "ok"]
    assert measurer.device_name == connect(ours).device_name


def test_servers_are_offered_again_after_crashes(farm, connect, statuses, faulty, tiled):
    faults = ["segfault", "abort", "exit in kernel"]
    measurer = connect(farm)
    assert statuses(measurer, *map(faulty, faults), tiled(8)) == [*["crash"] * 3, "ok"]
    farm.tracker.has(2)


def test_an_unknown_key_is_refused_with_the_known_ones(farm, connect):
    with pytest.raises(InputError, match=r"no server with the key 'bord'; give one .*\(board\)"):
        connect(farm.url.replace("board", "bord"), patience=600)


def test_a_tracker_and_a_server_are_not_taken_for_each_other(farm, connect):
    with pytest.raises(InputError, match="does not answer as a tracker"):
        connect(f"tracker://127.0.0.1:{farm.ours.port}/board")
    with pytest.raises(InputError, match="serves only through its tracker"):
        connect(farm.stock)
    with pytest.raises(InputError, match="it is not an RPC server"):
        connect(f"rpc://127.0.0.1:{farm.tracker.port}", patience=600)


def test_no_device_is_free(farm, connect, statuses, tiled, caplog, monkeypatch):
    monkeypatch.setattr(link, "_SECONDS_BEFORE_TELLING", 0.2)
    tracker = tvm.rpc.connect_tracker("127.0.0.1", farm.tracker.port)
    holders = [tracker.request("board") for _ in range(2)]
    with pytest.raises(InputError, match=r"after 1 s: no device is free \(2 registered"):
        connect(farm, patience=1)
    assert f"Waiting up to 1 s for {farm.url}: no device is free" in caplog.text
    holders.pop().get_function("CloseRPCConnection")()
    assert statuses(connect(farm), tiled(8), tiled(4), tiled(2)) == ["ok"] * 3
    holders.pop().get_function("CloseRPCConnection")()


def test_a_second_run_gets_a_turn(farm, connect, statuses, tiled, monkeypatch):
    monkeypatch.setattr(link, "LEASE_SECONDS", 0.5)
    first, second = connect(farm), connect(farm)
    assert statuses(second, tiled(8)) == statuses(first, tiled(8)) == ["ok"]


def test_the_tracker_dies_and_comes_back(
    farm, standing_lab, connect, statuses, faulty, tiled, caplog, until
):
    measurer = connect(farm, patience=300)
    farm.tracker.kill()
    assert statuses(measurer, tiled(8), tiled(4)) == ["ok"] * 2
    with ThreadPoolExecutor(1) as thread:
        # Each wrong kernel costs a session, and a new one needs the tracker.
        wrong = map(faulty, ["overrun", "drop a term", "skip a column"])
        batch = thread.submit(statuses, measurer, *wrong, tiled(2))
        until(lambda: "the tracker is gone" in caplog.text)
        farm.tracker = standing_lab.tracker(farm.tracker.port)
        assert batch.result() == [*["wrong"] * 3, "ok"]
    until(lambda: farm.ours.log.read_text().count("Registered with the tracker") == 2)
