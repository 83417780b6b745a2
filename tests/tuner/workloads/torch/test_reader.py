import pytest

from tuner.errors import InputError, ScheduleError
from tuner.exporting.runtime_check import compare_model
from tuner.workloads.loading import load_workload
from tuner.workloads.onnx.converters import CONVERTERS

torch = pytest.importorskip("torch", reason="PyTorch is an extra: pip install '.[torch]'")
nn = torch.nn


class Results(dict):
    """A container of a package that the file's reader does not import."""


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.tokens = nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, image, ids, scale):
        patches = nn.functional.max_pool2d(self.stem(image), 2).flatten(2).transpose(1, 2)
        hidden = self.layer(torch.cat([patches, self.tokens(ids)], 1))
        hidden[:, 0] += 1
        return Results(mean=hidden.mean(1) * scale, none=None, ids=ids, twice=(hidden, hidden))


def saved(path, model, *inputs, **options):
    torch.export.save(torch.export.export(model, inputs, **options), path)
    return path


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    pytree = torch.utils._pytree
    pytree.register_pytree_node(
        Results,
        lambda held: (list(held.values()), list(held)),
        lambda values, keys: Results(zip(keys, values, strict=True)),
        serialized_type_name="some_package.Results",
    )
    torch.manual_seed(0)
    batch = {0: torch.export.Dim("batch", max=8)}
    inputs = torch.randn(2, 3, 8, 8), torch.randint(20, (2, 5)), 3
    path = tmp_path_factory.mktemp("torch") / "mixed.pt2"
    return saved(path, Mixed().eval(), *inputs, dynamic_shapes=(batch, batch, None))


def test_a_program_is_read_as_pytorch_runs_it(mixed):
    workload = load_workload(mixed, {"image.0": 3})
    assert [(t.name, t.shape) for t in workload.graph.inputs] == [
        ("image", (3, 3, 8, 8)),
        ("ids", (3, 5)),
    ]
    assert [t.name for t in workload.graph.outputs] == [f"output_{i}" for i in range(4)]
    assert compare_model(workload).runtime.startswith("PyTorch")


def test_a_misread_operator_is_named(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), CONVERTERS["", "Sigmoid"])
    workload = load_workload(saved(tmp_path / "m.pt2", model, torch.ones(2, 4)), {})
    with pytest.raises(ScheduleError, match=r"PyTorch.*node tanh \(aten\.tanh\.default\)"):
        compare_model(workload)


@pytest.mark.parametrize(
    ("dims", "message"), [({}, r"add --dim image\.0=N"), ({"image.0": 9}, "from 0 to 8")]
)
def test_sizes_are_asked_for_and_kept_within_the_export(mixed, dims, message):
    with pytest.raises(InputError, match=message):
        load_workload(mixed, dims)


def test_a_model_in_training_is_refused(tmp_path):
    path = saved(tmp_path / "m.pt2", nn.BatchNorm1d(4), torch.ones(2, 4))
    with pytest.raises(InputError, match=r"in place; call model\.eval"):
        load_workload(path, {})


def test_a_checkpoint_is_not_taken_for_a_program(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "m.pt2")
    with pytest.raises(InputError, match=r"not an exported program.*torch\.export\.save") as caught:
        load_workload(tmp_path / "m.pt2", {})
    assert "\n" not in str(caught.value)
