import numpy as np
import pytest

import tuner

SPEC = "matmul:m=6,n=24,k=10"


def test_a_workload_is_tuned_once_and_then_found(tmp_path):
    a, b = (np.random.default_rng(0).random(shape, "f") for shape in [(6, 10), (10, 24)])
    runs = []
    for _ in range(2):
        matmul = tuner.compile(SPEC, a, b, trials=3, threads=1, db=tmp_path / "tuner.db")
        np.testing.assert_allclose(matmul(a, b), a @ b, rtol=1e-5)
        with tuner.open_database(tmp_path / "tuner.db") as database:
            runs.append(len(database.trials()))
    assert runs == [3, 3]


def test_untuned_needs_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNER_DB", raising=False)
    assert tuner.compile(SPEC, untuned=True).outputs[0].shape == (6, 24)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tiem": "1s"}, "no option 'tiem'; give any of .*time"),
        ({"threads": "2"}, "not a count"),
        ({"target": "gemmini"}, "runs on this CPU"),
    ],
)
def test_bad_options_get_one_line(options, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.compile(SPEC, **options)
