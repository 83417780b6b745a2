import pkgutil
import tomllib
from pathlib import Path

import pytest

import tuner
from tuner.runtime.binding import Library

torch = pytest.importorskip("torch", reason="PyTorch is an extra: pip install '.[torch]'")
nn, assert_close = torch.nn, torch.testing.assert_close
GUESSES = {"untuned": True, "threads": 1}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 8)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x, scale=2):
        return {"y": self.layer(x).relu() * scale + self.shift, "none": None}


class AroundAnSvd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(4, 3)

    def forward(self, x):
        return self.second(torch.linalg.svdvals(self.first(x).relu_()))


@pytest.fixture
def calls(monkeypatch):
    """The addresses of each library call's first input and first output."""
    seen, call = [], Library.__call__

    def recorded(library, *arrays):
        made = call(library, *arrays)
        seen.append((arrays[0].ctypes.data, (made[0] if type(made) is tuple else made).ctypes.data))
        return made

    monkeypatch.setattr(Library, "__call__", recorded)
    return seen


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """`torch.compile` with the back end that the package declares."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["tuner"])
    return lambda model, **options: torch.compile(model, backend=backend, options=GUESSES | options)


def test_a_module_is_tuned_once_and_copies_no_tensor(tmp_path, calls):
    x, counts = torch.randn(4, 6), []
    for model in (Scaled(), Scaled()):
        fast = tuner.compile(model, x, 3, trials=2, threads=1, db=tmp_path / "tuner.db")
        result = fast(x, 3)
        assert_close(result, model(x, 3))
        assert calls[-1] == (x.data_ptr(), result["y"].data_ptr())
        with tuner.open_database(tmp_path / "tuner.db") as database:
            counts.append(len(database.trials()))
    assert counts[0] == counts[1] > 0
    assert_close(fast(x.T.contiguous().T, 3), model(x, 3))
    for inputs, message in [((x, 4), "compiled as 3"), ((x[:2], 3), "has shape"), ((), "pass x")]:
        with pytest.raises(tuner.InputError, match=message):
            fast(*inputs)


def test_the_back_end_follows_the_weights_and_the_shapes(compiled, calls, caplog):
    first, second, x = Scaled(), Scaled(), torch.randn(4, 6)
    with torch.no_grad():
        for model in (first, second, first):
            assert_close(compiled(model)(x), model(x))
        assert_close(compiled(first)(x[:3]), first(x[:3]))
    assert len(calls) == 4
    assert "tuner" not in [record.name for record in caplog.records]


def test_gradients_are_right_and_training_is_left_to_pytorch(compiled, calls, caplog):
    model, x = Scaled(), torch.randn(4, 6, requires_grad=True)
    fast, leaves = compiled(model), [x, *model.parameters()]
    for _ in range(3):
        ours, theirs = (
            torch.autograd.grad(f(x)["y"].square().sum(), leaves) for f in (fast, model)
        )
        assert_close(ours, theirs)
        with torch.no_grad():
            model.layer.weight -= 0.01 * ours[1]
    assert len(calls) == 1
    assert caplog.text.count("being trained") == 1


def test_what_cannot_be_read_is_named_and_left_to_pytorch(compiled, calls, caplog):
    model, x = AroundAnSvd(), torch.randn(2, 4, 6)
    with torch.no_grad():
        assert_close(compiled(model)(x), model(x))
    assert "cannot read aten.linalg_svdvals.default, and leaves that" in caplog.text
    assert len(calls) == 2


def test_a_mistyped_option_is_an_error(compiled):
    with pytest.raises(Exception, match="no option 'tiem'"):
        compiled(Scaled(), tiem=1)(torch.ones(4, 6))


def test_one_library_serves_a_range_of_sizes():
    model, batch = nn.Linear(6, 8), torch.export.Dim("batch", min=1, max=9)
    fast = tuner.compile(model, torch.randn(4, 6), dynamic_shapes=({0: batch},), **GUESSES)
    for x in map(torch.randn, [(1, 6), (7, 6), (9, 6)]):
        assert_close(fast(x), model(x))
    with pytest.raises(tuner.InputError):
        fast(torch.randn(10, 6))
