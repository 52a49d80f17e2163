"""Find PyTorch's generated Python function for an operation, such as `torch.add`.

It costs about a third less than calling the operation by its schema. But it picks an overload by
its own rules, so it is used only after it has been seen to make the very same call.
"""

from collections.abc import Callable
from typing import Any

import torch

from outboard.pytorch import internals

_HOMES = (
    *(internals.torch_functions, internals.nn_functions, internals.linalg_functions),
    *(internals.special_functions, internals.fft_functions, internals.TensorBase),
)


class _Intercepted(Exception):
    """Carries the call that reached the dispatcher."""


class _Intercept(internals.TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it imports it, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = internals.tree_leaves((args, sorted((kwargs or {}).items())))
        raise _Intercepted(op, [id(v) if torch.is_tensor(v) else repr(v) for v in leaves])


def find(op: Any, /, *arguments: Any, **keywords: Any) -> Callable[..., Any] | None:
    """Return the binding that calls `op` for arguments of these types. This runs no kernel."""

    def dispatched_by(function: Callable[..., Any]) -> Any:
        try:
            with _Intercept():
                function(*arguments, **keywords)
        except _Intercepted as call:
            return call.args
        except Exception:  # The binding takes other arguments.
            pass
        return None

    name = op.overloadpacket.__name__
    if op.namespace == "aten" and (wanted := dispatched_by(op._op)):
        for home in _HOMES:
            if callable(binding := getattr(home, name, None)) and dispatched_by(binding) == wanted:
                return binding  # type: ignore[no-any-return]
    return None
