from pathlib import Path

import pytest

from tuner.system.compiler import compile_files
from tuner.system.loader import LoadError, SharedObject


def library(source, *options):
    return compile_files(["cc", "-shared", "-fPIC", *options, "a.c"], {"a.c": source})


def test_a_library_that_cannot_be_unloaded_is_never_served_for_a_later_one():
    for number in range(4):
        loaded = SharedObject(library(f"int f(void) {{ return {number}; }}", "-Wl,-z,nodelete"))
        assert loaded.symbols.f() == number
        del loaded


def test_memory_and_file_go_with_the_last_reference():
    def held():
        mappings = Path("/proc/self/maps").read_text().count(" (deleted)")
        return mappings, len(list(Path("/proc/self/fd").iterdir()))

    code = library("int f(void) { return 1; }")
    before = held()
    loaded = SharedObject(code)
    assert held() > before
    del loaded
    assert held() == before


def test_a_refusal_gives_the_reason_and_no_path():
    with pytest.raises(LoadError, match=r"^undefined symbol: absent$"):
        SharedObject(library("int absent(void); int f(void) { return absent(); }"))
