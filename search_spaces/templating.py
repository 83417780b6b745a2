"""The one way in which C, Python and HTML are made from templates."""

from collections.abc import Callable
from typing import Any

import jinja2


class Templates:
    """The files `templates/NAME.jinja` of one package, with the filters that they use.

    Only HTML is escaped. Into any other file, pass a user's text through a filter that quotes it,
    or not at all.
    """

    def __init__(self, package: str, **filters: Callable[..., Any]) -> None:
        self._environment = jinja2.Environment(
            loader=jinja2.PackageLoader(package),
            autoescape=jinja2.select_autoescape(["html.jinja"]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        self._environment.filters |= filters

    def render(self, name: str, /, **values: Any) -> str:
        return self._environment.get_template(f"{name}.jinja").render(values)
