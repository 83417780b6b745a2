"""Respells a file written for an older TVM, line for line, so that errors keep their place.

TVMScript parses a function's source and not its code, so the text itself has to change. TVM is
left as it is.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

_IN_S_TIR = (
    "Schedule ScheduleError ScheduleState StmtSRef TensorIntrin Trace MatchBufferRegion schedule "
    "tensor_intrin"
)
# The longest prefix of a dotted name decides.
_MOVED = {
    "tvm.arith": "tvm.sym",
    "tvm.dlight": "tvm.s_tir.dlight",
    "tvm.meta_schedule": "tvm.s_tir.meta_schedule",
    "tvm.nd": "tvm.runtime",
    "tvm.nd.array": "tvm.runtime.tensor",
    "tvm.nd.NDArray": "tvm.runtime.Tensor",
    "tvm.script.tir": "tvm.script.tirx",
    "tvm.script.tir.block": "tvm.script.tirx.sblock",
    "tvm.script.tir.block_attr": "tvm.script.tirx.sblock_attr",
    "tvm.script.tirx.block": "tvm.script.tirx.sblock",
    "tvm.script.tirx.block_attr": "tvm.script.tirx.sblock_attr",
    "tvm.tir": "tvm.tirx",
    "tvm.tir.Block": "tvm.s_tir.SBlock",
    "tvm.tir.BlockRealize": "tvm.s_tir.SBlockRealize",
    "tvm.tir.schedule.BlockRV": "tvm.s_tir.schedule.SBlockRV",
} | {f"tvm.tir.{name}": f"tvm.s_tir.{name}" for name in _IN_S_TIR.split()}
_KEYWORDS = {"out_sinfo": "out_ty", "sinfo_args": "ty_args"}
# What a pasted snippet means by a name that it never imports.
_USUAL_IMPORTS = """
import tvm
from tvm import relax, s_tir, te, tir, tirx, topi
from tvm.script import ir as I, relax as R, tirx as T
from tvm.tirx.layout import Axis
"""
_COMMENTED_IMPORT = re.compile(r"^# *((?:from (?:tvm|typing)\b|import tvm\b).*)$", re.MULTILINE)
_SCRIPT = re.compile(r"tvm\.script\.tirx?\.(\w+)")


@dataclass(frozen=True)
class Respelled:
    """Source code in today's spelling of TVM.

    `imports` are statements that `text` needs and lacks, as where TVM printed them commented.
    """

    original: str
    text: str
    imports: tuple[str, ...]

    def standalone(self) -> str:
        """A file that runs in plain Python. Its lines are no longer numbered as the user's."""
        if not self.imports:
            return self.text
        lines = self.text.split("\n")
        start = 0
        for position, node in enumerate(ast.parse(self.text).body):
            is_docstring = position == 0 and isinstance(node, ast.Expr)
            if not is_docstring and getattr(node, "module", None) != "__future__":
                break
            start = node.end_lineno or start
        rest = [line for line in lines[start:] if not _COMMENTED_IMPORT.match(line)]
        return "\n".join([*lines[:start], *self.imports, *rest])


def respell(text: str) -> Respelled:
    """`text` has only \\n for line ends. A file in today's spelling comes back as it is."""
    tree = ast.parse(text)
    implied = _imported([ast.parse(_USUAL_IMPORTS), *_commented_imports(text)])
    bound = _bound_names(tree)
    meanings = {name: path for name, path in implied.items() if name not in bound}
    editor = _Editor(text, meanings | _imported([tree]), bound)
    editor.visit(tree)
    new = editor.result()
    used = {node.id for node in ast.walk(ast.parse(new)) if isinstance(node, ast.Name)}
    missing = sorted(used & meanings.keys(), key=lambda name: meanings[name])
    return Respelled(text, new, tuple(_import_of(_moved(meanings[name]), name) for name in missing))


class _Editor(ast.NodeVisitor):
    """A visitor that finds the edits which older source code needs.

    `meanings` has the dotted path that each imported name stands for.
    """

    def __init__(self, text: str, meanings: Mapping[str, str], bound: set[str]) -> None:
        self._lines = [line.encode() for line in text.split("\n")]  # columns count bytes
        self._meanings, self._bound = meanings, bound
        self._edits: list[tuple[int, int, int, int, str]] = []
        self._in_older_function = False

    def result(self) -> str:
        lines = list(self._lines)
        for first, start, last, end, new in sorted(self._edits, reverse=True):
            joined = lines[first - 1][:start] + new.encode() + lines[last - 1][end:]
            lines[first - 1 : last] = [joined] + [b""] * (last - first)
        return b"\n".join(lines).decode()

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        names = list(_names_of(node))
        if all(_moved(path) == path for _, path in names):
            return
        self._replace(node, "; ".join(_import_of(_moved(path), name) for name, path in names))

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        outer = self._in_older_function
        for decorator in node.decorator_list:
            if self._is_older_prim_func(decorator, node):
                self._in_older_function = True
                self._add_flag(decorator)
        self.generic_visit(node)
        self._in_older_function = outer

    def visit_Attribute(self, node: ast.Attribute) -> None:
        path = self._path(node)
        # Today's `alloc_buffer` exists too, but a schedule cannot move what it allocates.
        if self._in_older_function and self._script_name(node) == "alloc_buffer":
            self._rename(node, "sblock_alloc_buffer")
        elif node.attr == "get_block" and node.attr not in self._bound:
            self._rename(node, "get_sblock")
        elif path is not None and _moved(path) != path:
            root = ast.unparse(node).partition(".")[0]
            new, home = _moved(path), _moved(self._meanings[root]) + "."
            if new.startswith(home):
                self._replace(node, f"{root}.{new.removeprefix(home)}")
            else:
                is_free = new.startswith("tvm.s_tir.") and "s_tir" not in self._bound
                self._replace(node, new.removeprefix("tvm.") if is_free else new)
            return
        self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> None:
        call = node.value
        name = self._script_name(call.func) if isinstance(call, ast.Call) else None
        if name == "preflattened_buffer":  # it only repeated a shape
            self._replace(node, "pass")
            return
        if self._in_older_function and name in ("func_attr", "block_attr", "sblock_attr"):
            for each in ast.walk(call):
                self._respell_attribute(each)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if (self._path(node.func) or "").startswith(("tvm.script.relax.", "tvm.relax.")):
            for word in node.keywords:
                if word.arg in _KEYWORDS:
                    line, start = word.lineno, word.col_offset
                    self._edits.append(
                        (line, start, line, start + len(word.arg), _KEYWORDS[word.arg])
                    )
        self.generic_visit(node)

    def _respell_attribute(self, node: ast.AST) -> None:
        match node:
            case ast.Constant(str(key)) if key.startswith("tir."):
                self._replace(node, repr("tirx." + key.removeprefix("tir.")))
            # It still parses, but the build then fails to read the flag.
            case ast.Call(function, [ast.Constant(flag)]) if self._script_name(function) == "bool":
                self._replace(node, repr(bool(flag)))

    def _is_older_prim_func(self, decorator: ast.expr, function: ast.FunctionDef) -> bool:
        named = decorator.func if isinstance(decorator, ast.Call) else decorator
        keywords = [word.arg for word in getattr(decorator, "keywords", [])]
        if self._script_name(named) != "prim_func" or "s_tir" in keywords:
            return False
        has_blocks = any(self._script_name(n) in ("block", "sblock") for n in ast.walk(function))
        return has_blocks or self._path(named) == "tvm.script.tir.prim_func"

    def _add_flag(self, decorator: ast.expr) -> None:
        line, column = _end(decorator)
        flag = "(s_tir=True)"
        if isinstance(decorator, ast.Call):
            given: list[ast.expr | ast.keyword] = [*decorator.args, *decorator.keywords]
            line, column = max(map(_end, given), default=(line, column - 1))
            flag = ", s_tir=True" if given else "s_tir=True"
        self._edits.append((line, column, line, column, flag))

    def _path(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute):
            return (owner := self._path(node.value)) and f"{owner}.{node.attr}"
        return self._meanings.get(node.id) if isinstance(node, ast.Name) else None

    def _script_name(self, node: ast.AST) -> str | None:
        """`grid` for `T.grid`."""
        found = _SCRIPT.fullmatch(self._path(node) or "")
        return found[1] if found else None

    def _replace(self, node: ast.expr | ast.stmt, new: str) -> None:
        if new != ast.unparse(node):
            self._edits.append((node.lineno, node.col_offset, *_end(node), new))

    def _rename(self, node: ast.Attribute, new: str) -> None:
        line, column = _end(node)
        self._edits.append((line, column - len(node.attr), line, column, new))


def _end(node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def _moved(path: str) -> str:
    old = max((old for old in _MOVED if f"{path}.".startswith(f"{old}.")), key=len, default=None)
    return path if old is None else _MOVED[old] + path.removeprefix(old)


def _import_of(path: str, name: str | None) -> str:
    module, _, last = path.rpartition(".")
    if name is None:
        return f"import {path}"
    statement = f"from {module} import {last}" if module else f"import {last}"
    return statement if name == last else f"{statement} as {name}"


def _names_of(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str | None, str]]:
    """Each name and its dotted path. `import a.b` gives no name of its own."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield alias.asname, alias.name
        else:
            yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"


def _imported(trees: Iterable[ast.AST]) -> dict[str, str]:
    meanings = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, path in _names_of(node):
                package = path.partition(".")[0]
                meanings[name or package] = path if name else package
    return meanings


def _commented_imports(text: str) -> Iterator[ast.AST]:
    for statement in _COMMENTED_IMPORT.findall(text):
        try:
            yield ast.parse(statement)
        except SyntaxError:  # prose that starts like an import
            continue


def _bound_names(tree: ast.AST) -> set[str]:
    """The file's imports and definitions, and its variables outside any function or class."""
    names = set(_imported([tree]))
    names |= {n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return names
