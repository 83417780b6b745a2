"""Reads a PrimFunc, a TIR module or a Relax module, from a Python file or from the caller."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from tuner.errors import InputError
from tuner.graph.function_graph import graph_of_task
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.task_graph import Graph
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.prim_funcs import task_of_prim_func
from tuner.workloads.relax.reader import graph_of_relax
from tuner.workloads.specs import suggestion
from tuner.workloads.user_code import import_file

KINDS = (tirx.PrimFunc, relax.Function, tvm.IRModule)


def read(file: WorkloadFile) -> OperatorGraph | Graph:
    """NAME is a variable of the file, a function of a module in it, or `Module.function`."""
    members = {k: v for k, v in vars(import_file(file.path)).items() if isinstance(v, KINDS)}
    if not members:
        raise InputError(
            f"{file.path} defines no PrimFunc or IRModule at its top level; add one, as with "
            "@T.prim_func(s_tir=True)"
        )
    name = _chosen(file, members)
    variable, _, function = name.partition(".")
    where = f"{file.path}:{name}" if file.member else str(file.path)
    if isinstance(module := members[variable], tvm.IRModule) and not function:
        function = _entry_of(module, where, f"add one's name, as in {file.path}:{variable}.NAME")
    if function:
        return _graph_of_function(module[function], module, file.dims, where)
    return graph_of_object(module, file.dims, where)


def graph_of_object(workload: Any, dims: Mapping[str, int], where: str) -> OperatorGraph | Graph:
    if not isinstance(workload, KINDS):
        raise InputError(
            f"a {type(workload).__name__} is not a workload; give a spec, a path, a PrimFunc or "
            "an IRModule"
        )
    if isinstance(workload, tvm.IRModule):
        entry = _entry_of(workload, where, "call one of them main")
        return _graph_of_function(workload[entry], workload, dims, where)
    return _graph_of_function(workload, tvm.IRModule(), dims, where)


def _graph_of_function(
    function: Any, module: Any, dims: Mapping[str, int], where: str
) -> OperatorGraph | Graph:
    if isinstance(function, relax.Function):
        return graph_of_relax(module, function, dims, where)
    if not isinstance(function, tirx.PrimFunc):
        raise InputError(f"{where} has no body to tune; name a PrimFunc or a Relax function")
    return graph_of_task(task_of_prim_func(function, dims, where))


def _chosen(file: WorkloadFile, members: Mapping[str, Any]) -> str:
    if file.member is None:
        distinct = {id(member): name for name, member in reversed(list(members.items()))}
        if "main" in members or len(distinct) == 1:
            return "main" if "main" in members else next(iter(members))
        raise InputError(
            f"{file.path} defines {', '.join(members)}; choose one, as in "
            f"{file.path}:{next(iter(members))}"
        )
    modules = {name: item for name, item in members.items() if isinstance(item, tvm.IRModule)}
    inner = [f"{name}.{function}" for name, m in modules.items() for function in _functions(m)]
    if file.member in [*members, *inner]:
        return file.member
    matches = [name for name in inner if name.partition(".")[2] == file.member]
    if len(matches) == 1:
        return matches[0]
    fix = suggestion(file.member, matches or [*members, *inner])
    raise InputError(f"{file.path} has no one function or module called {file.member!r}; {fix}")


def _entry_of(module: Any, where: str, fix: str) -> str:
    names = _functions(module)
    graphs = [name for name in names if isinstance(module[name], relax.Function)]
    if "main" in names:
        return "main"
    if not names:
        raise InputError(f"{where} is an empty module; add a function to it")
    if len(graphs or names) > 1:
        raise InputError(f"{where} has the functions {', '.join(graphs or names)}; {fix}")
    return (graphs or names)[0]


def _functions(module: Any) -> list[str]:
    return sorted(str(var.name_hint) for var in module.get_global_vars())
