"""Fills in the C under templates/.

Of a description, only numbers, checked identifiers and words from fixed lists ever reach them.
"""

from typing import Any

from search_spaces.accelerator.c_expressions import c_type
from search_spaces.accelerator.calls import DriverCall, Instruction, Transfer
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import bytes_of
from search_spaces.templating import Templates

#: Raise it when the simulator comes to count otherwise, so that stored cycles are not mixed.
SIMULATOR_VERSION = 1

_TEMPLATES = Templates("search_spaces.accelerator", c_type=c_type, bytes=bytes_of)


def render(template: str, description: Description, /, **values: Any) -> str:
    return _TEMPLATES.render(
        template,
        **values,
        description=description,
        dma=description.dma,
        prototype=lambda call: _prototype(description, call),
    )


def driver_header(description: Description) -> str:
    return render("driver.h", description)


def simulator_source(description: Description) -> str:
    return render("sim.c", description, version=SIMULATOR_VERSION)


def _prototype(description: Description, call: DriverCall) -> str:
    pointers = {}
    if isinstance(call, Instruction) and not description.memory:
        pointers = {
            name: f"{'' if name == 'out' else 'const '}{c_type(dtype)} *"
            for name, dtype in call.dtypes.items()
        }
    elif isinstance(call, Transfer) and description.dma is not None:
        pointers = {"src": "const void *"} if call in description.dma.load else {"dst": "void *"}
    names = [arg if isinstance(arg, str) else f"fixed{i}" for i, arg in enumerate(call.args)]
    listed = (pointers.get(name, f"{description.host.integer_type} ") + name for name in names)
    return f"void {call.function}({', '.join(listed) or 'void'})"
