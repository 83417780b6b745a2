import pytest

from tuner.errors import InputError
from tuner.measure.measurer import open_measurer
from tuner.measure.remote.address import parse_address
from tuner.system.limits import Limits


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("rpc://127.0.0.1:9090", "rpc://127.0.0.1:9090"),
        (" RPC://Board.local:9090/ ", "rpc://board.local:9090"),
        ("rpc://[::1]:9090/Key", "rpc://[::1]:9090/Key"),
        ("tracker://lab:9190/pi5", "tracker://lab:9190/pi5"),
    ],
)
def test_addresses_are_read(text, normal):
    assert str(parse_address(text)) == normal


@pytest.mark.parametrize(
    "text",
    [
        *("rpc://", "rpc://host", "rpc://:9090", "rpc://host:0", "rpc://host:70000"),
        *("rpc://host:port", "rpc://[::1:9090", "rpc://host:1?x", "rpc://user:secret@host:1"),
        *("tracker://host:9190", "tracker://host:9190/", "tracker://host:9190/two words"),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="--device") as raised:
        parse_address(text)
    assert "secret" not in str(raised.value)


def test_the_environment_sets_how_long_a_device_is_waited_for(monkeypatch):
    monkeypatch.setenv("TUNER_WAIT", "300")
    assert Limits().patience == 300
    monkeypatch.setenv("TUNER_WAIT", "long")
    with pytest.raises(InputError, match="TUNER_WAIT"):
        Limits()


@pytest.mark.parametrize("target", [None, "gemmini"])
def test_a_database_given_as_a_device_keeps_its_password(target):
    url = "postgresql://me:secret@127.0.0.1/tuner"
    with pytest.raises(InputError, match="--device") as raised:
        open_measurer(target=target, devices=[url], threads=1, seed=0)
    assert "secret" not in str(raised.value)
