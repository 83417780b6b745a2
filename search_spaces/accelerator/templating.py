"""Fills in the C under templates/.

Of a description, only numbers, checked identifiers and words from fixed lists ever reach them.
"""

import functools
from typing import Any

import numpy as np

from search_spaces.accelerator import arguments
from search_spaces.accelerator.c_expressions import c_type
from search_spaces.accelerator.calls import POOLING
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import bytes_of
from search_spaces.accelerator.rows import RowChip
from search_spaces.templating import Templates

_TEMPLATES = Templates("search_spaces.accelerator", c_type=c_type, bytes=bytes_of, limits=np.iinfo)


def render(template: str, description: Description, /, **values: Any) -> str:
    return _TEMPLATES.render(
        template,
        **values,
        description=description,
        dma=description.dma,
        row_chip=RowChip(description) if description.has_rows else None,
        arguments=arguments,
        pooling=POOLING,
        prototype=functools.partial(arguments.prototype, description),
    )


def driver_header(description: Description) -> str:
    return render("driver.h", description)
