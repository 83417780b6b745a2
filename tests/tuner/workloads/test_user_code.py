import pytest

from tuner.workloads.user_code import import_file


@pytest.mark.parametrize(
    ("head", "encoding", "word"),
    [
        ("", "utf-8", "größe"),
        ("\ufeff", "utf-8", "größe"),
        ("\ufeff", "utf-16-le", "größe"),
        ("\ufeff", "utf-16-be", "größe"),
        ("\ufeff# coding: utf-8\r\n", "utf-16-le", "größe"),
        ("# -*- coding: latin-1 -*-\n", "latin-1", "größe"),
        ("#!/usr/bin/env python\n# coding=shift_jis\n", "shift_jis", "表示"),
    ],
)
def test_a_file_keeps_its_text_in_any_encoding_that_it_declares(head, encoding, word, tmp_path):
    (path := tmp_path / "work.py").write_bytes(f"{head}{word} = '{word}'\r\n".encode(encoding))
    assert getattr(import_file(path), word) == word
