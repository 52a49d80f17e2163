"""The alias under torch.compile, whose fake tensors are made before the core can translate."""

from typing import Any

import torch

from outboard.device.alias.callers import is_program, replace
from outboard.device.core import core
from outboard.imports import when_imported
from outboard.pytorch import internals, patching


def _install_fakes() -> None:
    dispatch = patching.original("torch._subclasses.fake_tensor:FakeTensorMode.dispatch")

    def ours(value: Any) -> Any:
        return core.translate(value) if isinstance(value, torch.device) else value

    def translating(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: ours(value) for name, value in (kwargs or {}).items()}
        return dispatch(mode, op, types, tuple(map(ours, args)), named)

    replace("torch._subclasses.fake_tensor:FakeTensorMode.dispatch", translating)


def _install_attributes() -> None:
    """Compiled code sees the same device as code that is not."""

    def show(name: str, as_cuda: Any) -> None:
        target = f"torch._dynamo.variables:TensorVariable.{name}"
        original = patching.original(target)

        def attribute(tensor: Any, tx: Any) -> Any:
            is_ours = tensor.device is not None and tensor.device.type == "rgpu"
            if is_ours and core.shows_cuda() and is_program(tx.f_code.co_filename):
                return internals.ConstantVariable.create(as_cuda(tensor.device.index))
            return original(tensor, tx)

        replace(target, attribute)

    show("method_attr_device", lambda index: torch.device("cuda", index))
    show("method_attr_is_cuda", lambda index: True)


def _install_rules() -> None:
    # Dynamo's guard would ask from PyTorch's own code, and so get the other answer.
    guarded = patching.original("torch._dynamo.variables.torch:constant_fold_functions_need_guards")
    guarded.pop(torch.accelerator.current_accelerator, None)
    classes = patching.original(
        "torch._dynamo.variables:UserDefinedClassVariable._in_graph_classes"
    )
    classes().discard(torch.cuda.Event)


def install() -> None:
    _install_fakes()
    when_imported(internals.DYNAMO, _install_attributes)
    when_imported(internals.DYNAMO, _install_rules)
