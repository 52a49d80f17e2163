"""Launch a kernel as one message. Its form, with its constants and options, is sent once."""

import functools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from outboard.device import session
from outboard.device.api.lazy_numbers import with_values
from outboard.device.core import core
from outboard.device.triton import definitions, sources, writes
from outboard.device.triton.driver import RemoteDriver
from outboard.errors import ON_HOST, OutboardError, Unsupported
from outboard.pytorch import internals
from outboard.wire import kernels, messages

# A form is found by its arguments' types alone if they are all of these.
_SIMPLE = frozenset((int, float, bool, type(None), torch.Tensor, torch.nn.Parameter))
_SIMPLE_CONSTANTS = frozenset((int, float, bool, type(None), str, tl.dtype))
_INT64 = range(-(1 << 63), 1 << 63)
Operands = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]

_launch = torch.ops.outboard.kernel.default._op
_trial = threading.local()  # While the autotuner times a launch, `times` gets the result.


class Compiled:
    """What a launch returns. Its figures and its code come from the server, when asked for."""

    def __init__(self, function: Any, number: int, options: dict[str, Any]) -> None:
        self.name, self._function, self._number = function.fn.__name__, function, number
        self._options = options

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *given, stream=None: self._function[grid](*given, **self._options)

    def __getattr__(self, name: str) -> Any:
        if name not in ("asm", "metadata", "n_regs", "n_spills", "n_max_threads"):
            raise AttributeError(f"A Triton kernel on a remote GPU has no {name}. {ON_HOST}")
        found = session.ask(kernels.DescribeKernel(self._number, name == "asm"))
        if name == "metadata":
            return types.SimpleNamespace(**found[name])
        return found if name == "asm" else found[name]

    def _init_handles(self) -> None:
        """Scripts call this before they read the figures, which the server does itself."""


class _Form(NamedTuple):
    number: int
    compiled: Compiled
    split: Callable[[Any], Operands] | None  # For arguments of the same simple types.


class _Kernel:
    def __init__(self, function: Any) -> None:
        self.function, self.source = function, sources.source_of(function)
        self.effects = writes.effects_of(function)
        self.names = [parameter.name for parameter in function.params]
        self.is_constant = [parameter.is_constexpr for parameter in function.params]
        self.bind = _binder(function)
        self.by_types: dict[Any, _Form] = {}
        self._by_description: dict[bytes, _Form] = {}

    def describe(self, values: Sequence[Any], options: dict[str, Any]) -> tuple[_Form, Operands]:
        lists: dict[str, list[Any]] = {"inputs": [], "written": [], "numbers": [1, 1, 1]}
        places: dict[str, list[int]] = {"inputs": [], "written": [], "numbers": []}
        describer, pointers = sources.Describer(), set()

        def refer(position: int, value: Any) -> kernels.Value | None:
            among: Any = "numbers"
            if isinstance(value, torch.Tensor):
                if value.is_cpu:
                    raise ValueError(definitions.NOT_ON_DEVICE)
                pointers.add(name := self.names[position])
                among = "written" if name in self.effects.written else "inputs"
            elif type(value) not in (float, bool) and not (type(value) is int and value in _INT64):
                return None
            lists[among].append(value)
            places[among].append(position)
            return kernels.Operand(among, len(lists[among]) - 1)

        arguments = tuple(
            describer.describe(value, functools.partial(refer, position))
            if not self.is_constant[position]
            else describer.describe(value)
            for position, value in enumerate(values)
        )
        self._check_casts(pointers)
        named = {name: describer.describe(value) for name, value in options.items()}
        if not pointers:  # A tensor tells the operation its device.
            lists["inputs"].append(torch.empty(0, device="rgpu"))
        key = messages.encode((arguments, named))
        if (form := self._by_description.get(key)) is None:
            number = next(definitions.numbers)
            command = kernels.DefineLaunch(number, self.source.number, arguments, named)
            needs = [self.source.number, *describer.numbers()]
            definitions.known[number] = definitions.Definition(command, needs)
            split = _splitter(places) if pointers else None
            form = _Form(number, Compiled(self.function, number, options), split)
            self._by_description[key] = form
        return form, (lists["inputs"], lists["written"], lists["numbers"][3:])

    def _check_casts(self, pointers: set[str]) -> None:
        if any(pointers.isdisjoint(origins) for origins in self.effects.casts):
            raise Unsupported(
                f"The Triton kernel {self.function.fn.__name__} makes a pointer from a number, "
                "and data_ptr() is no address on a remote GPU.",
                f"Pass each tensor as an argument. {ON_HOST}",
            )


def _binder(function: Any) -> Callable[..., Any]:
    """Return a function with the kernel's parameters, which sorts a call's arguments."""
    parameters = function.signature.parameters.values()
    defaults = {f"default_{p.name}": p.default for p in parameters if p.default is not p.empty}
    declared = [
        f"*{p.name}"
        if p.kind is p.VAR_POSITIONAL
        else p.name + f"=default_{p.name}" * (p.default is not p.empty)
        for p in parameters
    ]
    every = "".join(f"{p.name}, " for p in function.params)
    constants = "".join(f"{p.name}, " for p in function.params if p.is_constexpr)
    name = function.fn.__name__ if function.fn.__name__.isidentifier() else "kernel"
    head = f"def {name}({', '.join([*declared, '**_options'])}):"
    exec(f"{head} return ({every}), ({constants}), _options", defaults)
    return defaults[name]  # type: ignore[no-any-return]


def _splitter(places: dict[str, list[int]]) -> Callable[[Any], Operands]:
    lists = ("".join(f"values[{n}], " for n in positions) for positions in places.values())
    return eval("lambda values: ([{}], [{}], [{}])".format(*lists))  # type: ignore[no-any-return]


def _run(function: Any, /, *given: Any, grid: Any, warmup: bool, **named: Any) -> Any:
    kernel = function.__dict__.get("outboard_kernel")
    if kernel is None or not kernel.source.is_current():
        kernel = function.outboard_kernel = _Kernel(function)
    for hook in function.pre_run_hooks:
        hook(*given, **named)
    values, constants, options = kernel.bind(*given, **named)
    if callable(grid) and not warmup:
        grid = grid(dict(zip(kernel.names, values, strict=True)))
    key = (*map(type, values), constants, *options.items())
    try:
        form = kernel.by_types[key]
        inputs, written, numbers = form.split(values)
        if not (warmup or _trial.__dict__):
            _launch(form.number, inputs, written, [*(*grid, 1, 1)[:3], *numbers])
            return form.compiled
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, OutboardError):
            raise
    return _run_slowly(kernel, values, options, key, None if warmup else grid)


def _run_slowly(kernel: _Kernel, values: Any, options: Any, key: Any, grid: Any) -> Any:
    """With no grid, only compile the kernel."""
    is_simple = all(  # 0.0 and -0.0 would have one key, and a NaN none.
        type(value) in _SIMPLE_CONSTANTS and (type(value) is not float or abs(value) > 0)
        if is_constant
        else type(value) in _SIMPLE and (type(value) is not int or value in _INT64)
        for value, is_constant in zip(
            (*values, *options.values()), (*kernel.is_constant, *[True] * len(options)), strict=True
        )
    )
    values = [_real(value) for value in values]
    if any(p.kind is p.VAR_POSITIONAL for p in kernel.function.signature.parameters.values()):
        raise Unsupported("A Triton kernel on a remote GPU cannot take *args.", ON_HOST)
    form, (inputs, written, numbers) = kernel.describe(values, options)
    if is_simple and form.split:
        kernel.by_types[key] = form
    sizes = [operator.index(size) for size in (*(grid or ()), 1, 1, 1)[:3]]
    if grid is not None and not _trial.__dict__:
        _launch(form.number, inputs, written, [*sizes, *numbers])
        return form.compiled
    definitions.send(form.number)
    operands = form.number, inputs, written, [*sizes, *numbers]
    milliseconds = torch.ops.outboard.kernel_trial(*operands, grid is not None)
    getattr(_trial, "times", []).append(milliseconds)
    return form.compiled


def _real(value: Any) -> Any:
    """A warm-up may stand a dtype in for a tensor."""
    if type(value).__name__ == "MockTensor":
        return torch.empty(0, dtype=value.dtype, device="rgpu")
    return with_values(value)


def _time_on_server(call: Callable[[], object], **_: Any) -> list[float]:
    _trial.times = []
    try:
        call()
        return [sum(_trial.times)] * 3
    finally:
        del _trial.times


def _is_ours(arguments: Any) -> bool:
    """A program that only imports rgpu may have a GPU of its own too."""
    tensors = filter(torch.is_tensor, internals.tree_leaves(arguments))
    return any(tensor.is_rgpu for tensor in tensors)


def install() -> None:
    has_own_gpu = not core.asked_gpus() and torch.cuda.is_available()
    run_here, bench = JITFunction.run, Autotuner._bench

    def run_where_its_tensors_are(function: Any, /, *given: Any, **named: Any) -> Any:
        return (_run if _is_ours((given, named)) else run_here)(function, *given, **named)

    def bench_on_server(tuner: Any, *given: Any, **named: Any) -> Any:
        if has_own_gpu and not _is_ours((given, named)):
            return bench(tuner, *given, **named)
        own = vars(tuner).get("do_bench")
        tuner.do_bench = _time_on_server
        try:
            return bench(tuner, *given, **named)
        finally:
            del tuner.do_bench
            vars(tuner).update({"do_bench": own} if own else {})

    JITFunction.run = run_where_its_tensors_are if has_own_gpu else _run
    Autotuner._bench = bench_on_server
    if not has_own_gpu:
        triton.runtime.driver.set_active(RemoteDriver())
