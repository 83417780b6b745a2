import re

import pytest

onnx_nodes = pytest.importorskip("onnx_nodes")


def test_a_sample_of_the_node_tests_is_right_or_refused_by_name(capsys):
    assert onnx_nodes.main(["--sample", "30", "--seed", "0"]) == 0, capsys.readouterr().out
    assert int(re.search(r"(\d+) right", capsys.readouterr().out)[1]) >= 20
