"""What the simulator of a chip with rows counts and refuses, shown by programs for its driver."""

import subprocess

import pytest

from search_spaces.accelerator.templating import driver_header

PROGRAMS = {
    "right": "start(); loads(); multiply(0); store(0.25f, 0); fence();",
    "ties to even": "start(); loads(); multiply(0); store(1 / 32.0f, 0); fence();",
    "relu": "start(); loads(); multiply(0); store(-1, 1); fence();",
    "commands": "start(); for (int i = 0; i < 99; ++i) gemmini_rocc_config_mvin(16, 16); fence();",
    "no set-up": "loads();",
    "no state": "start(); gemmini_rocc_mvin2(in, 0, 16, 16);",
    "no flag": "start(); loads(); gemmini_rocc_matmul(0, 0, 16, 16, 16, 16, 1);",
    "other weights": "start(); loads(); multiply(0); gemmini_rocc_matmul(ACC, 0, 0, 1, 16, 16, 0);",
    "adds to nothing": "start(); loads(); multiply(0x40000000);",
    "short rows": "start(); gemmini_rocc_config_mvin(16, 16); gemmini_rocc_mvin(in, 0, 24, 16);"
    "multiply(0);",
    "no fence": "start(); loads();",
    "off the granule": "start(); sim_array(in, 2048); gemmini_rocc_config_mvin(16, 16);"
    "gemmini_rocc_mvin(in + 1, 0, 16, 1);",
    "size off the granule": "start(); gemmini_rocc_config_mvin(16, 16);"
    "gemmini_rocc_mvin(in, 0, 15, 1);",
    "stride off the granule": "start(); gemmini_rocc_config_mvin(17, 16);"
    "gemmini_rocc_mvin(in, 0, 16, 2);",
    "inside a row": "start(); gemmini_rocc_config_mvin3(0, 16, 0, 1);"
    "gemmini_rocc_mvin3(in, ACC + 4, 16, 1);",
}
PRELUDE = """
#include <stdio.h>
#include "driver.h"
#define ACC 0x80000000u
#define fence gemmini_rocc_fence
static int8_t in[2048] __attribute__((aligned(64))), out[256] __attribute__((aligned(64)));
static void start(void) { gemmini_rocc_flush(); gemmini_rocc_config_ex(1); }
static void loads(void) { gemmini_rocc_config_mvin(32, 16); gemmini_rocc_mvin(in, 0, 32, 16); }
static void multiply(uint32_t flag) { gemmini_rocc_matmul(ACC | flag, 0, 16, 16, 16, 16, 1); }
static void store(float scale, int relu) {
  gemmini_rocc_config_mvout(16, scale, relu, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  gemmini_rocc_mvout(out, ACC, 16, 16);
}
static void report(void) { printf("%.0f %d %s\\n", sim_cycles(), out[255], sim_fault()); }
"""


@pytest.fixture(scope="module")
def results(machine, tmp_path_factory):
    table = machine.preset_table("gemmini-rocc")
    table["dma"]["granule"] = {"address": 4, "size": 4, "stride": 4}
    table["memory"]["accumulator"]["addresses"] = "bytes"
    chip, folder = machine(table), tmp_path_factory.mktemp("programs")
    calls = "".join(f"sim_reset(); {program} report();\n" for program in PROGRAMS.values())
    main = f"int main(void) {{ for (int i = 0; i < 2048; ++i) in[i] = -3;\n{calls} }}"
    (folder / "main.c").write_text(PRELUDE + main)
    (folder / "driver.h").write_text(driver_header(chip.description))
    (folder / "sim.o").write_bytes(chip.toolchain.driver)
    subprocess.run(["gcc", "main.c", "sim.o", "-lm"], cwd=folder, check=True)
    lines = subprocess.check_output([folder / "a.out"], text=True).splitlines()
    return {name: line.split(" ", 2) for name, line in zip(PROGRAMS, lines, strict=True)}


def test_a_store_scales_rounds_to_even_and_clamps(results):
    found = [results[name][1:] for name in ("right", "ties to even", "relu")]
    assert found == [["36", "(null)"], ["4", "(null)"], ["0", "(null)"]]


def test_the_host_pays_for_each_command(results, rocc):
    assert int(results["commands"][0]) == 102 * rocc.description.host.cycles_per_command


def test_the_chip_orders_its_queues_by_itself(results, rocc):
    dma, (product,) = rocc.description.dma, rocc.description.instruction
    in_turn = 2 * (16 * dma.request_cycles + dma.latency) + product.cycles + product.latency
    assert in_turn < int(results["right"][0]) < in_turn + 40


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("no set-up", "the set-up call has not been made"),
        ("no state", "gemmini_rocc_config_mvin2 has not been called"),
        ("no flag", "an address lacks its memory's flag"),
        ("other weights", "its weights are not those in the array"),
        ("adds to nothing", "uninitialised read"),
        ("short rows", "uninitialised read"),
        ("no fence", "missing fence"),
        ("off the granule", "the main-memory address breaks its granule"),
        ("size off the granule", "the length of a row breaks its granule"),
        ("stride off the granule", "the main-memory stride breaks its granule"),
        ("inside a row", "on-chip address or stride inside a row"),
    ],
)
def test_a_broken_rule_is_a_fault(results, program, fault):
    assert fault in results[program][2]
