import pytest

from search_spaces.accelerator.reading import presets
from tuner.errors import InputError
from tuner.schedules.targets import open_target

ROCC = presets()["gemmini-rocc"].read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "", "setup: only format 2 has this; write format = 2"),
        ("raw = 0x2000_0000", "raw = 0x4000_0000", "memory.accumulator.flags: give each flag bits"),
        ("raw = 0x2000_0000", "raw = 0x200", "memory.accumulator.flags: give each flag bits"),
        ('"uint32_t"', '"int"', "host.integer_type: memory.accumulator.flags need 32 bits"),
        ('"256KiB"', '"256KiB"\nrow_bytes = 8', "memory.scratchpad.row_bytes: a line of the"),
        ('"64KiB"', "32", "memory.accumulator.size: one call needs 64 bytes"),
        ("broadcasts = true", "granule.size = 24", "dma.granule: the input moves in lines of 16"),
        ("max_row_bytes = 64", "max_row_bytes = 48", "dma.max_row_bytes: an on-chip row has 64"),
        ('"pool_pitch", ', "", "dma.store[0].args: 'pool_size' needs 'pool_pitch'"),
        ('"scale", "relu"', '"relu"', "dma.store[0].args: 'relu' means nothing without 'scale'"),
        ('"scale", "relu"', '"scale", "rows"', "dma.store[0].args: 'rows' is there twice"),
        ('"b", "rows",', '"b",', "instruction[0].args: its shape needs 'rows'"),
        ("accumulate = 0x4000_0000, ", "", "instruction[0].args: nothing clears its sums"),
        ("cycles_per_operation", "cycles_per_element", "host.cycles_per_element: format 2 counts"),
        ("config_mvin2", "config_mvin", "dma.load[1].config.function: 'gemmini_rocc_config_mvin'"),
    ],
)
def test_a_contradiction_gets_one_line_with_the_file_and_the_key(tmp_path, old, new, message):
    assert old in ROCC
    (file := tmp_path / "mine.toml").write_text(ROCC.replace(old, new, 1))
    with pytest.raises(InputError) as caught:
        open_target(str(file), 1)
    assert str(caught.value).startswith(f"{file}: {message}")
    assert "\n" not in str(caught.value)


def test_a_stored_key_names_the_preset_again():
    key = open_target("gemmini-rocc", 1).key
    assert key.startswith("gemmini-rocc-")
    assert open_target(key, 1).key == key
