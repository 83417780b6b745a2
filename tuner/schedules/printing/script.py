"""Prints functions as TVMScript that can share a file with other code."""

from collections.abc import Mapping

import tvm
from tvm import s_tir

from search_spaces.ir import PrimFunc


def module_script(name: str, functions: Mapping[str, PrimFunc]) -> str:
    """A class called `name`. The file must import `tvm`, `I`, `T` and `Axis`."""
    module = tvm.IRModule(
        {key: s_tir.renew_defs(f).with_attr("global_symbol", key) for key, f in functions.items()}
    )
    lines = module.script(show_meta=True).splitlines()
    text = "\n".join(line for line in lines if not line.startswith("# from ")).strip()
    return text.replace("@I.ir_module\nclass Module:", f"@I.ir_module\nclass {name}:", 1)
