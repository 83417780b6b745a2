"""From a TOML file or the name of a preset to a description."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import webencodings
from pydantic import ValidationError

from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import Mistake
from search_spaces.errors import TargetError

_LARGEST_FILE = 2**20
_WANTED = {"dict_type": "a table", "model_type": "a table", "list_type": "a list"}


class Contradiction(TargetError):
    """The error for values of a description that are valid alone and do not fit together."""


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}


def read_description(path: Path) -> Description:
    """Raises TargetError with one line that names the file and the key."""
    return description_of(read_table(path), path)


def read_table(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise TargetError(f"there is no file {path}; check the path in --target")
        if path.stat().st_size > _LARGEST_FILE:
            raise TargetError(f"{path} is too large for a description; check the path in --target")
        return tomllib.loads(_text(path.read_bytes()))
    except OSError as error:
        raise TargetError(f"cannot read {path}: {error.strerror}; check the file") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TargetError(f"{path} is not TOML: {error}; mend the file") from None
    except ValueError:  # Python converts no integer of thousands of digits
        raise TargetError(f"{path} holds a number that is far too long; mend the file") from None


def description_of(table: dict[str, Any], path: Path) -> Description:
    """`path` is the file that errors name."""
    try:
        return Description.model_validate(table)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the better clue.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        is_clash = isinstance(first.get("ctx", {}).get("error"), Mistake)
        text = " ".join(f"{path}: {_explained(first)}".splitlines())
        raise (Contradiction if is_clash else TargetError)(text) from None


def _text(content: bytes) -> str:
    # Only comments and labels can hold anything but ASCII, so bytes that are no UTF-8 do no harm.
    text, _ = webencodings.decode(content, "utf-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _explained(error: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    cause, given = error.get("ctx", {}).get("error"), error["input"]
    if isinstance(cause, Mistake):
        key += f".{cause.key}"
    if cause is not None:
        text = str(cause)
    elif error["type"] == "extra_forbidden":
        known = _keys_beside(error["loc"])
        near = difflib.get_close_matches(error["loc"][-1].lower(), known, 1)
        text = f"unknown key; use {near[0] if near else 'one of ' + ', '.join(known)}"
    elif error["type"] == "missing":
        text = "this key is missing; add it"
    else:
        wanted = _WANTED.get(error["type"], error["msg"].removeprefix("Input should be "))
        fix = wanted if wanted == error["msg"] else f"give {wanted}"
        text = f"{_shown(given)} will not do; {fix}"
    return f"{key.lstrip('.')}: {text}"


def _shown(value: Any) -> str:
    try:
        return "a table" if isinstance(value, dict) else f"{value!r:.60}"
    except ValueError:
        return "so long a number"


def _keys_beside(location: tuple[Any, ...]) -> list[str]:
    root = Description.model_json_schema()

    def resolved(schema: Any) -> Any:
        schema = schema.get("anyOf", [schema])[0]
        return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    table = root
    for part in location[:-1]:
        inner = table.get("items") or table.get("additionalProperties")
        table = resolved(inner or table["properties"][part])
    return list(table["properties"])
