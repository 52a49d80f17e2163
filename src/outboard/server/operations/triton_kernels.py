"""A session's Triton kernels. This is the one place where the server runs a client's source.

A GPU compiles them, and a CPU server interprets them. Triton is imported at the first launch.
"""

import __future__

import collections
import functools
import importlib.util
import linecache
import math
import pkgutil
import statistics
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from outboard.server.backends.base import Backend
from outboard.wire import kernels, messages

TRIAL_MILLISECONDS, MAX_TRIAL_RUNS = 100, 200
MAX_CODE_CHARS = 2 << 20  # Of each stage of the compiler's.
_FILE_PREFIX = "/client/"
_CACHE_BYTES = 64 << 20  # Written between two timed runs, to empty the GPU's own cache.
# A script that asks a CPU server is told of a small kernel.
_INTERPRETED = {"n_regs": 32, "n_spills": 0, "n_max_threads": 1024, "metadata": {"shared": 1024}}

_is_allowed = False


def allow(is_allowed: bool) -> None:
    global _is_allowed
    _is_allowed = is_allowed


@functools.cache
def _load_triton(is_interpreted: bool) -> Any:
    if not _is_allowed:
        raise NotImplementedError(
            "this server runs no program's source. Start it with `outboard serve --allow-kernels`."
        )
    if importlib.util.find_spec("triton") is None:
        raise NotImplementedError(f"the server has no Triton. Install it for {sys.executable}.")
    import triton

    if is_interpreted:
        from outboard.server.operations import interpreter

        interpreter.add_bfloat16()
        interpreter.add_libdevice()
        interpreter.add_constants_on_the_left()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    return triton


class _Launch:
    def __init__(self, function: Any, arguments: list[Any], options: dict[str, Any]) -> None:
        """An argument that changes between launches is a function of their operands."""
        self.function, self._options = function, options
        self._fixed = arguments
        self._varying = [
            (n, each.get) for n, each in enumerate(arguments) if type(each) is _Varying
        ]
        self.compiled: Any = None

    def run(self, operands: tuple[Any, Any, Any], warms_up: bool = False) -> None:
        arguments = self._fixed.copy()
        for position, get in self._varying:
            arguments[position] = get(operands)
        grid = tuple(operands[2][:3])
        self.compiled = self.function.run(*arguments, grid=grid, warmup=warms_up, **self._options)


class _Varying:
    def __init__(self, get: Callable[[Any], Any]) -> None:
        self.get = get


class TritonKernels:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._is_interpreted = backend, backend.devices[0].type == "cpu"
        self._sources: dict[int, kernels.DefineFunction] = {}
        self._forms: dict[int, kernels.DefineLaunch] = {}
        self._functions: dict[int, Any] = {}
        self._launches: dict[int, _Launch] = {}

    def save(self) -> list[kernels.DefineFunction | kernels.DefineLaunch]:
        return [*self._sources.values(), *self._forms.values()]

    def perform(self, command: kernels.KernelCommand) -> messages.Done | None:
        match command:
            case kernels.DefineFunction():
                self._sources[command.number] = command
            case kernels.DefineLaunch():
                self._forms[command.number] = command
            case kernels.DescribeKernel():
                return messages.Done(self._describe(command))
        return None

    def launch(self, number: int, *operands: Any) -> None:
        try:
            (self._launches.get(number) or self._prepare(number)).run(operands)
        except Exception as error:
            raise self._named(number, error) from None

    def try_out(self, number: int, inputs: Any, written: Any, numbers: Any, times: bool) -> float:
        """A configuration that does not fit the GPU, or that the kernel refuses, takes for ever."""
        try:
            launch = self._launches.get(number) or self._prepare(number)
            if not times:
                launch.run((inputs, written, numbers), warms_up=True)
                return 0.0
            return self._time(launch, inputs, written, numbers)
        except Exception as error:
            if times and self._is_unfit(error):
                return math.inf
            raise self._named(number, error) from None

    def _is_unfit(self, error: BaseException | None) -> bool:
        unfit = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
        while error and type(error).__name__ not in unfit:
            if self._is_interpreted and type(error) is AssertionError:
                break
            error = error.__cause__
        return error is not None

    def _time(self, launch: _Launch, inputs: Any, written: Any, numbers: Any) -> float:
        storages = [tensor.untyped_storage() for tensor in written]
        kept = [storage.clone() for storage in storages]

        def run() -> tuple[Any, Any]:
            try:
                start = self._backend.record(index)
                launch.run((inputs, written, numbers))
                return start, self._backend.record(index)
            finally:
                for storage, before in zip(storages, kept, strict=True):
                    storage.copy_(before)

        device = [*written, *inputs][0].device
        index = self._backend.devices.index(device)
        run()
        if self._is_interpreted:  # Its time says nothing of a GPU's, so the first that works wins.
            return 1.0
        estimate_ms = max(self._backend.elapsed_ms(*run()), 1e-3)
        cache, marks = torch.empty(_CACHE_BYTES, dtype=torch.uint8, device=device), []
        for _ in range(min(math.ceil(TRIAL_MILLISECONDS / estimate_ms), MAX_TRIAL_RUNS)):
            cache.zero_()
            marks.append(run())
        return statistics.median(self._backend.elapsed_ms(*pair) for pair in marks)

    def _named(self, number: int, error: Exception) -> Exception:
        if isinstance(error, torch.OutOfMemoryError):
            return error
        source = self._sources[self._forms[number].function]
        lines, cause = [], error
        while cause.__cause__ and isinstance(cause.__cause__, Exception):
            lines.append(str(cause))
            cause = cause.__cause__
        said = "\n".join([*lines * (not self._is_interpreted), f"{type(cause).__name__}: {cause}"])
        if isinstance(cause, NotImplementedError):
            return NotImplementedError(f"{source.name}: {cause}")
        file, line = _innermost_place(cause) or source.place
        return RuntimeError(f"{source.name}, at {file}:{line}: {said}")

    def _describe(self, command: kernels.DescribeKernel) -> Any:
        if self._is_interpreted:
            return {} if command.wants_code else _INTERPRETED
        launch = self._launches.get(command.launch)
        if launch is None or (compiled := launch.compiled) is None:
            raise RuntimeError("it has not been compiled in this process. Launch it again.")
        if command.wants_code:
            return {k: v[:MAX_CODE_CHARS] for k, v in compiled.asm.items() if isinstance(v, str)}
        compiled._init_handles()
        fields = compiled.metadata._asdict().items()
        figures = {name: getattr(compiled, name, 0) for name in _INTERPRETED}
        return figures | {"metadata": {k: v for k, v in fields if isinstance(v, int | str)}}

    def _prepare(self, number: int) -> _Launch:
        form = self._forms[number]
        function = self._function(form.function)
        options = {name: self._value(value) for name, value in form.options.items()}
        launch = self._launches[number] = _Launch(
            function, list(map(self._value, form.arguments)), options
        )
        return launch

    def _function(self, number: int) -> Any:
        if number in self._functions:
            return self._functions[number]
        triton, source = _load_triton(self._is_interpreted), self._sources[number]
        file, line = source.place
        # Triton reads the source back by this name, and reports its lines.
        name, text = f"{_FILE_PREFIX}{number}/{file}", "\n" * (line - 1) + source.source
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        scope: dict[str, Any] = {"__name__": f"kernel_{number}", "_language": triton.language}
        scope |= {k: self._value(v) for k, v in source.scope.items() if not _has_function(v)}
        made: dict[str, Any] = {}
        flags = __future__.annotations.compiler_flag
        late = {k: v for k, v in source.scope.items() if _has_function(v)}
        scope |= dict.fromkeys(late)  # A function may use itself.
        exec(compile(text, name, "exec", flags, dont_inherit=True), scope, made)
        (plain,) = made.values()
        self._functions[number] = function = (
            triton.constexpr_function(plain)
            if source.options is None
            else triton.jit(plain, **source.options)
        )
        try:
            scope |= {key: self._value(value) for key, value in late.items()}
        except BaseException:
            del self._functions[number]
            raise
        return function

    def _value(self, value: kernels.Value) -> Any:
        match value:
            case kernels.Plain():
                return value.value
            case kernels.Operand(among, index):
                which = ("inputs", "written", "numbers").index(among)
                return _Varying(lambda operands: operands[which][index])
            case kernels.Function():
                return self._function(value.number)
            case kernels.Imported():
                return self._import(value.name)
            case kernels.Items(items, None):
                return self._applied(lambda *parts: parts, items)
            case kernels.Items(items, fields):
                return self._applied(collections.namedtuple("Fields", fields or ()), items)  # type: ignore[misc]
            case kernels.Made():
                return self._applied(self._import(value.maker.name), value.arguments)
        assert isinstance(value, kernels.Module)
        module = types.ModuleType(value.name)
        vars(module).update({name: self._value(each) for name, each in value.members.items()})
        return module

    def _import(self, name: str) -> Any:
        triton = _load_triton(self._is_interpreted)
        found = pkgutil.resolve_name(name)
        if self._is_interpreted and triton.language.core.is_builtin(found):
            # The interpreter replaces these in their modules, and only while it runs.
            own = found.__name__
            for home in (triton.language, triton.language.math):
                if getattr(home, own, None) is found:
                    return lambda *a, home=home, **k: getattr(home, own)(*a, **k)
        return found

    def _applied(self, make: Callable[..., Any], values: Sequence[kernels.Value]) -> Any:
        parts = list(map(self._value, values))
        if not any(type(part) is _Varying for part in parts):
            return make(*parts)
        return _Varying(
            lambda operands: make(*(p.get(operands) if type(p) is _Varying else p for p in parts))
        )


def _has_function(value: kernels.Value) -> bool:
    return isinstance(value, kernels.Function | kernels.Module)


def _innermost_place(error: BaseException) -> tuple[str, int] | None:
    """The interpreter runs a kernel as Python, so a traceback has the kernel's own line."""
    places = [
        (frame.f_code.co_filename.removeprefix(_FILE_PREFIX).partition("/")[2], line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith(_FILE_PREFIX)
    ]
    return places[-1] if places else None
