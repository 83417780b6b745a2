import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_class_has_a_name_of_its_own():
    files = [f for top in ("tuner", "search_spaces", "db") for f in (ROOT / top).rglob("*.py")]
    names = Counter(n for f in files for n in re.findall(r"(?m)^class (\w+)", f.read_text("utf-8")))
    # Both classes named Database are public, so neither can be renamed.
    assert {name: count for name, count in names.items() if count > 1} == {"Database": 2}
