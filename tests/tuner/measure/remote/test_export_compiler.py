import pytest

import tuner


def test_an_export_reaches_the_device_with_the_given_compiler(ours, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "tuner.db"))
    with pytest.raises(tuner.InputError, match="--cc 'no-such-compiler' is not a program"):
        tuner.export("add:m=2,n=2", tmp_path / "a.json", device=ours.url, cc="no-such-compiler")
