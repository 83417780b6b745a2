import json
import re
import tomllib
from pathlib import Path

import pytest

import search_spaces.accelerator
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.reading import presets
from search_spaces.accelerator.simulator import simulator_source
from search_spaces.accelerator.templating import driver_header
from tuner.errors import InputError
from tuner.schedules.targets import open_target

GEMMINI = presets()["gemmini"].read_text()
ROOT = Path(__file__).parents[3]


@pytest.fixture
def key_of(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return open_target(str(tmp_path / "mine.toml"), 4).key

    return read


def edited(old, new):
    assert old in GEMMINI
    return GEMMINI.replace(old, new, 1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GEMMINI,
        GEMMINI.replace("\n", "\r\n"),
        edited('"256KiB"', '"256 kib"'),
        edited('"256KiB"', "262144"),
        edited('"256KiB"', '"262144"'),
        edited('"256KiB"', '"0.25MiB"'),
        edited("memory.scratchpad", "memory.spad"),
        edited('["input", "weight"]', '["weight", "input"]'),
        edited("cycles = 16\n", 'cycles = 16\nweight_dtype = "int8"\ntransposed_b = false\n'),
        edited("bytes_per_cycle = 16", "bytes_per_cycle = 16.0"),
        edited("[host]\ncycles_per_element = 1\n", ""),
        'name = "mine"\nformat = 1\n' + GEMMINI,
    ],
)
def test_the_same_meaning_has_the_same_key(key_of, text):
    assert key_of(text) == open_target(" Gemmini ", 1).key


def test_a_file_that_windows_saved_as_unicode_reads_the_same(key_of):
    assert key_of(GEMMINI, "utf-16") == key_of(GEMMINI)


@pytest.mark.parametrize(
    "change",
    [("256KiB", "128KiB"), ("latency = 100", "latency = 99"), ('"src", "dst"', '"dst", "src"')],
)
def test_another_meaning_has_another_key(key_of, change):
    assert re.fullmatch("accelerator-[0-9a-f]{12}", key_of(edited(*change)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size =", "sise =", "memory.scratchpad.sise: unknown key; use size"),
        ("max_rows", "max_row", "dma.max_row: unknown key; use max_rows"),
        (
            "cycles = 16",
            'cycles = "16"',
            "instruction[0].cycles: '16' will not do; give a valid integer",
        ),
        ("cycles = 16", "cycles = true", "instruction[0].cycles: True will not do"),
        ("cycles = 16\n", "", "instruction[0].cycles: this key is missing"),
        ("per_cycle = 16", "per_cycle = nan", "dma.bytes_per_cycle: nan will not do"),
        ('"256KiB"', '"256 kB"', "memory.scratchpad.size: '256 kB' could count in 1000s"),
        ('"256KiB"', '"big"', "memory.scratchpad.size: 'big' is not a size"),
        ('"256KiB"', "-4", "memory.scratchpad.size: -4 will not do"),
        (
            '"256KiB"',
            "300",
            "instruction[0].shape: its tiles need 512 bytes and memory.scratchpad.size",
        ),
        ('"gemmini_gemm"', '"f(); g"', "instruction[0].function: 'f(); g' is not a C identifier"),
        ('"gemmini_gemm"', '"f\\n"', "instruction[0].function: 'f\\n' is not a C identifier"),
        ('"gemmini_gemm"', '"while"', "instruction[0].function: 'while' is a name that C"),
        (
            '"gemmini_add"',
            '"gemmini_gemm"',
            "instruction[1].function: 'gemmini_gemm' is used twice",
        ),
        ('"accumulate"', '"exit(1)"', "instruction[0].args: 'exit(1)' is unknown"),
        (', "accumulate"', "", "instruction[0].args: nothing clears its sums"),
        ('"int8"', '"int4"', "instruction[0].input_dtype: 'int4' will not do; give 'int8'"),
        ("[16, 16, 16]", "[16, 16]", "instruction[0].shape: a gemm has 3 sizes"),
        ('holds = ["input", "weight"]', 'holds = ["input"]', "memory: 0 memories hold 'weight'"),
        (
            'operands = ["input", "weight"]',
            'operands = ["input"]',
            "dma.load: 0 calls move 'weight'",
        ),
        ("max_rows = 16", "max_padding = 1", "dma.load[0].args: give a load pad_top"),
        ('"waiter", ', "", "fence.args: 'waiter' is missing"),
        ("[fence]", "[fence", "is not TOML"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_the_key(key_of, old, new, message):
    with pytest.raises(InputError) as raised:
        key_of(edited(old, new))
    assert "mine.toml" in str(raised.value)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_file_and_a_stored_key_are_explained(tmp_path):
    with pytest.raises(InputError, match="there is no file"):
        open_target(str(tmp_path / "none.toml"), 1)
    with pytest.raises(InputError, match="give that file with --target"):
        open_target("accelerator-0123456789ab", 1)
    assert open_target(open_target("vta", 1).key, 8) == open_target("vta", 1)


def test_labels_never_reach_the_c():
    text = 'name = "*/ label"\n' + edited("memory.scratchpad", 'memory."*/ label"')
    description = Description.model_validate(tomllib.loads(text))
    assert "label" not in driver_header(description) + simulator_source(description)


def test_the_published_schema_and_the_reference_have_every_key():
    schema = Description.model_json_schema()
    file = Path(search_spaces.accelerator.__file__).with_name("description.schema.json")
    assert json.loads(file.read_text()) == schema
    reference = (ROOT / "docs" / "accelerator-reference.md").read_text()
    keys = {key for table in (schema, *schema["$defs"].values()) for key in table["properties"]}
    assert [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", reference)] == []


@pytest.mark.parametrize("prefix", ["", "0x"])
def test_a_number_of_thousands_of_digits_gets_a_message(prefix, tmp_path):
    path = tmp_path / "long.toml"
    path.write_text(f"name = {prefix}{'9' * 5000}\n")
    with pytest.raises(InputError, match=r"long\.toml.* number"):
        open_target(str(path), 1)
