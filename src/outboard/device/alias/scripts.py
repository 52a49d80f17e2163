"""`is_cuda` in TorchScript, which its interpreter answers by itself.

Each is rewritten as `x.device.type == "cuda"`, which the core answers. That means the same in any
PyTorch, so the code can still be saved.
"""

import atexit
from typing import Any

from outboard.device.alias.callers import replace
from outboard.pytorch import internals, patching


def _rewrite(graph: Any) -> None:
    for node in graph.findAllNodes("prim::is_cuda"):
        with graph.insert_point_guard(node):
            kind = graph.insert("prim::type", [graph.insert("prim::device", [node.input()])])
            answer = graph.insert("aten::eq", [kind, graph.insertConstant("cuda")])
        node.output().replaceAllUsesWith(answer)
        node.destroy()


def _rewrite_module(module: Any) -> None:
    for name in module._method_names():
        _rewrite(module._get_method(name).graph)


def _rewrite_unit(unit: Any, prefix: str = "") -> None:
    for function in unit.get_functions():
        if function.qualified_name.startswith(prefix):
            _rewrite(function.graph)


def _after_loading(name: str) -> None:
    load = patching.original(f"torch._C:{name}")

    def load_and_rewrite(unit: Any, *rest: Any) -> Any:
        module = load(unit, *rest)
        _rewrite_unit(unit)
        return module

    replace(f"torch._C:{name}", load_and_rewrite)


def install() -> None:
    internals.set_script_hooks(_rewrite_module, lambda function: _rewrite(function.graph))
    atexit.register(internals.set_script_hooks, None, None)  # Or they are freed after Python is.
    for name in ("import_ir_module", "import_ir_module_from_buffer"):
        _after_loading(name)
    compile_class = patching.original("torch._C:_jit_script_class_compile")

    def compile_and_rewrite(*arguments: Any) -> Any:
        made = compile_class(*arguments)
        _rewrite_unit(internals.script_unit, f"{made.qualified_name()}.")
        return made

    replace("torch._C:_jit_script_class_compile", compile_and_rewrite)
