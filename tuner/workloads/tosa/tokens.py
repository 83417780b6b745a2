"""MLIR text as a stream of tokens, each read once, with its line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

DEEPEST_NESTING = 64
_OPENING, _CLOSING = frozenset("([{<") | {"{-#"}, frozenset(")]}>") | {"#-}"}
# Every repetition is possessive, so that no text takes more than linear time.
_TOKEN = re.compile(
    r"""(?P<space>(?:\s++|//[^\n]*+)++)
    |(?P<string>"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+")
    |(?P<tensor>tensor\s*+<\s*+(?:(?:\d++|[?*])\s*+x\s*+)*+)
    |(?P<number>[-+]?(?:0x[0-9a-fA-F]++|\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?))
    |(?P<value>%[\w.$-]++(?:\#\d++)?)
    |(?P<word>[@\#!^]?[A-Za-z_][\w.$]*+)
    |(?P<mark>->|\{-\#|\#-\}|.)""",
    re.VERBOSE | re.ASCII,
)


class TextError(Exception):
    """The error for a fault at a line of the text."""

    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")


@dataclass(frozen=True, slots=True)
class Token:
    """One word, number or mark of the text.

    `depth` is how many brackets are open before it.
    """

    kind: str
    text: str
    line: int
    depth: int


class Tokens:
    """A stream of the tokens of a text."""

    def __init__(self, text: str) -> None:
        self._stream = _tokens_of(text)
        self.next = self.last = next(self._stream)

    def take(self) -> Token:
        if self.next.kind == "end":
            raise self.expected("more")
        self.last, self.next = self.next, next(self._stream)
        return self.last

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(f"'{text}'")

    def expect_kind(self, kind: str, what: str) -> str:
        if self.next.kind != kind:
            raise self.expected(what)
        return self.take().text

    def items(self, closing: str) -> Iterator[None]:
        """Yields before each item of a list with commas, and takes its closing bracket."""
        while not self.accept(closing):
            yield
            if self.next.text != closing and not self.accept(","):
                raise self.expected(f"',' or '{closing}'")

    def skip(self) -> None:
        """One token, or if it opens a bracket, everything up to the one that closes it."""
        depth = self.take().depth
        while self.next.depth > depth:
            self.take()

    def expected(self, what: str) -> TextError:
        if self.next.kind == "end":
            return TextError(self.last.line, "the text is cut short")
        return TextError(self.next.line, f"expected {what}, and found {self.next.text[:24]!r}")


def _tokens_of(text: str) -> Iterator[Token]:
    line, depth = 1, 0
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match.group()
        if word == '"':
            raise TextError(line, "a string is cut short")
        if kind != "space":
            yield Token(kind, word, line, depth)
        if kind in ("space", "tensor"):
            line += word.count("\n")
        if kind in ("mark", "tensor"):
            depth += (kind == "tensor" or word in _OPENING) - (word in _CLOSING)
        if depth > DEEPEST_NESTING:
            raise TextError(line, f"brackets are nested more than {DEEPEST_NESTING} deep")
    yield Token("end", "", line, depth)
