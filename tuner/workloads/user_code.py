"""Imports a Python file that the user named."""

import hashlib
import importlib.util
import linecache
import re
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import webencodings

from search_spaces.errors import tvm_reason
from tuner.errors import InputError
from tuner.workloads.older_spelling import Respelled, respell


def import_file(path: Path) -> ModuleType:
    """Runs the file, once for each content, under a name that can shadow no other module.

    The spelling of an older TVM is brought up to date first.
    """
    content = _content(path)
    name = "_tuner_file_" + hashlib.sha256(bytes(path.resolve()) + content).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    # TVMScript takes a file's name only as Unicode, which a path need not be under LC_ALL=C.
    origin = str(path.resolve()).encode(errors="backslashreplace").decode()
    spec = importlib.util.spec_from_file_location(
        name, origin, loader=SourceFileLoader(name, origin)
    )
    if spec is None or path.suffix.lower() != ".py":
        raise InputError(f"{path} is not a Python file; give a name that ends in .py")
    # TVMScript looks a function's source up through sys.modules.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Last on the path, so that the file finds its neighbours and none of them shadows a package.
    folder = str(path.resolve().parent)
    sys.path.append(folder)
    try:
        source = _respelled(content)
        # TVMScript then parses this text, which without a date is never read again from disk.
        linecache.cache[origin] = (len(content), None, _lines(source.text), origin)
        exec("\n".join(source.imports), vars(module))
        exec(compile(source.text, origin, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        line, reason = _fault(error, origin)
        place = f"{path}, line {line}" if line else path
        raise InputError(f"{place}: {reason}; make the file run in Python first") from error
    finally:
        if sys.path[-1:] == [folder]:
            sys.path.pop()
    return module


def read_source(path: Path) -> Respelled:
    """The text that `import_file` runs, for a file that it has accepted."""
    return _respelled(_content(path))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def _respelled(content: bytes) -> Respelled:
    text, _ = webencodings.decode(content, "utf-8", errors="surrogateescape")
    # TVM's `show()` prints colours even into a file.
    plain = re.sub(r"\x1b\[[0-9;]*m", "", text).encode(errors="surrogateescape")
    # Python has the last word, since a file may declare its encoding in a comment.
    return respell(importlib.util.decode_source(plain))


def _lines(text: str) -> list[str]:
    return [f"{line}\n" for line in text.split("\n")]


def _fault(error: BaseException, origin: str) -> tuple[int | None, str]:
    """The line of the file that failed, and why."""
    # TVMScript fails in the decorator, and names the true line in a picture of the source.
    pictured = re.search(rf"error: (.*?)\s*--> {re.escape(origin)}:(\d+)", str(error), re.DOTALL)
    if pictured:
        return int(pictured[2]), " ".join(pictured[1].split())
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == origin]
    line = frames[-1].lineno if frames else getattr(error, "lineno", None)
    reason = error.msg if isinstance(error, SyntaxError) else tvm_reason(error)
    return line, f"{type(error).__name__}: {reason}"
