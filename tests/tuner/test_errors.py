import subprocess
import sys

import pytest

import tuner


def test_a_database_that_cannot_be_opened_raises_a_tuner_error(tmp_path):
    with pytest.raises(tuner.TunerError) as caught:
        tuner.open_database(tmp_path / "missing.db")
    assert type(caught.value) is tuner.DatabaseError


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import tuner; tuner.TunerError", {"db", "search_spaces", "numpy"}),
        ("import db; db.DatabaseError", {"tuner", "sqlalchemy"}),
    ],
)
def test_the_shared_base_class_imports_nothing_more(code, unwanted):
    code += "; import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not unwanted & set(imported.split())
