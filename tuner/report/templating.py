"""Fills in the files under templates/. Whatever goes into HTML is escaped."""

from typing import Any

import jinja2

from tuner.display import figures
from tuner.display.tables import as_text, printable

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("tuner.report"),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _visible(value: object) -> str:
    """A control or direction character would otherwise hide, or turn the text around it."""
    return "\n".join(map(printable, as_text(value).expandtabs().split("\n")))


_ENVIRONMENT.filters |= {
    "visible": _visible,
    "counted": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
    "figure": figures.figure,
    "percent": lambda share: "" if share is None else f"{share:.{0 if share >= 0.095 else 1}%}",
    "whole": figures.whole,
}


def render(template: str, /, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(values)
