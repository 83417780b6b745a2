import subprocess
from pathlib import Path

import tuner

EXAMPLES = Path(__file__).parents[2] / "examples"


def exported(name, spec, folder):
    options = {"target": str(EXAMPLES / f"{name}.toml"), "db": folder / "tuner.db"}
    (task,) = tuner.tune(spec, trials=2, **options).tasks
    assert task.failures == 0
    tuner.export(spec, folder, **options)
    return task


def test_dma_conv_pads_by_dma_and_runs_on_its_own_driver(tmp_path):
    task = exported("dma_conv", "conv2d:c=512,h=7,w=7,k=512,r=3,pad=1,bias=1,relu=1", tmp_path)
    dots, epilogue = 512 * 49 * 512 // 8, 512 * 49
    assert 2 * dots + epilogue < task.cycles < 1.1 * 2 * dots
    # The epilogue is all that the host computes on each call.
    kernel = (tmp_path / "kernel.c").read_text().partition("void tuner_kernel0")[2]
    assert kernel.partition("\n}\n")[0].count("SIM_HOST_WORK") == 1
    driver = f"DRIVER={EXAMPLES / 'dma_conv_driver.c'}"
    output = subprocess.check_output(["make", "-sC", tmp_path, "test", driver], text=True)
    assert output == "kernel: passed\nkernel_packed: passed\n"


def test_tile_add_is_four_calls_with_the_stride_of_the_matrix(tmp_path):
    exported("tile_add", "add:m=4,n=4", tmp_path)
    printing = '{ printf("%d %d %d\\n", rows, columns, stride);\n'
    text = (EXAMPLES / "tile_add_driver.c").read_text().replace("{\n", printing, 1)
    (tmp_path / "mine.c").write_text(f"#include <stdio.h>\n{text}")
    output = subprocess.check_output(["make", "-sC", tmp_path, "test", "DRIVER=mine.c"], text=True)
    assert output == "2 2 4\n" * 4 + "kernel: passed\n"


def test_dma_conv_calls_vtas_own_functions_and_counts_vectors(tmp_path):
    exported("dma_conv_vectors", "conv2d:c=32,h=7,w=7,k=8,r=3,pad=1,bias=1,relu=1", tmp_path)
    logging = """printf("%u %u %u %u %u %u %u\\n", x_size, y_size, x_stride, x_pad_before,
                        y_pad_before, x_pad_after, y_pad_after);"""
    text = (EXAMPLES / "dma_conv_vectors_driver.c").read_text()
    text = text.replace("  vector *const box", f"{logging} vector *const box")
    (tmp_path / "mine.c").write_text(f'#include <stdio.h>\n#include "driver.h"\n{text}')
    output = subprocess.check_output(["make", "-sC", tmp_path, "test", "DRIVER=mine.c"], text=True)
    assert "7 7 7 1 1 1 1\n" in output
    assert output.endswith("kernel_packed: passed\n")
