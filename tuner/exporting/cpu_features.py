"""Where a running program learns whether its CPU has the instructions that kernels use."""

from dataclasses import dataclass

from search_spaces.cpu.hardware import Cpu


@dataclass(frozen=True)
class FeatureBit:
    """A bit in one of the words that templates/cpu_check.c.jinja reads."""

    word: str
    bit: int


# By LLVM's names. On x86-64 the words are CPUID's, and elsewhere Linux's.
_BITS = {
    "x86_64": {
        "leaf1_ecx": {"fma": 12, "sse4.1": 19, "sse4.2": 20, "avx": 28, "f16c": 29},
        "leaf7_ebx": {
            **{"avx2": 5, "bmi2": 8, "avx512f": 16},
            **{"avx512dq": 17, "avx512bw": 30, "avx512vl": 31},
        },
        "leaf7_ecx": {"avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11},
        "leaf7_edx": {"avx512fp16": 23},
        "leaf7_1_eax": {"avxvnni": 4, "avx512bf16": 5},
        # The registers that the operating system saves.
        "xcr0": {"avx": 2, "avx512f": 7},
    },
    "aarch64": {
        "hwcap": {"neon": 1, "fullfp16": 10, "rdm": 12, "dotprod": 20, "sve": 22},
        "hwcap2": {"sve2": 1, "i8mm": 13},
    },
    "riscv64": {
        "hwcap": {letter: ord(letter) - ord("a") for letter in "mafdcv"},
        "hwprobe": {"zba": 3, "zbb": 4, "zbs": 5},
    },
}


def feature_bits(cpu: Cpu) -> dict[FeatureBit, str]:
    """The bits that must be set, each with its feature's name."""
    return {
        FeatureBit(word, bit): feature
        for word, bits in _BITS[cpu.architecture].items()
        for feature, bit in bits.items()
        if feature in cpu.features
    }
