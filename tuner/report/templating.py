"""Fills in the files under templates/. Whatever goes into HTML is escaped."""

from search_spaces.templating import Templates
from tuner.display import figures
from tuner.display.tables import as_text, printable


def _visible(value: object) -> str:
    """A control or direction character would otherwise hide, or turn the text around it."""
    return "\n".join(map(printable, as_text(value).expandtabs().split("\n")))


render = Templates(
    "tuner.report",
    visible=_visible,
    counted=lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
    figure=figures.figure,
    percent=lambda share: "" if share is None else f"{share:.{0 if share >= 0.095 else 1}%}",
    whole=figures.whole,
).render
