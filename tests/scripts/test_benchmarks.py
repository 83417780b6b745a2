import importlib
import pkgutil

import benchmarks
import pytest
from benchmarks import release

MODULES = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]


@pytest.mark.parametrize("name", MODULES)
def test_each_module_finds_what_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_an_unknown_commit_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="git knows no commit 'no-such-commit'"):
        release.main(["--commit", "no-such-commit", "--cache", str(tmp_path)])
