"""What `.item()` returns under --lazy-reads: a number that waits only when its value is needed.

It is no subclass of float or int, because C code would read such an object's own value and never
ask. C code that takes only a real number refuses this one, with an error that names its type.

Pending numbers stand in one queue, each after its operands. They are worked out from the front, as
answers come. So a long sum holds no chain of its terms, and needs no recursion.
"""

import collections
import copy
import math
import numbers
import operator
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from outboard.device.core import Fetch

MAX_PENDING = 4096

Plain = int | float

_pending: collections.deque["LazyNumber"] = collections.deque()
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class LazyNumber:
    __slots__ = ("_fetch", "_is_done", "_operands", "_operation", "_outcome")
    plain_type: ClassVar[type]

    def __init__(
        self, fetch: Fetch | None, operation: Any = None, operands: tuple[Any, ...] = ()
    ) -> None:
        self._fetch, self._operation, self._operands = fetch, operation, operands
        self._is_done = False
        self._outcome: Plain | Exception | Fetch = 0  # A Fetch is one that failed.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.plain_type

    def is_due(self) -> bool:
        return self._is_done or self._fetch is None or self._fetch.has_come()

    def await_answer(self) -> bool:
        """Return whether this number comes from the server."""
        if fetch := self._fetch:
            fetch.number()
        return fetch is not None

    def outcome(self) -> Plain | Exception | Fetch:
        """Its operands are done. A failure is kept for whoever needs the value."""
        fetch, operands = self._fetch, self._operands
        if self._is_done:
            return self._outcome
        if fetch:
            self._outcome = fetch if (number := fetch.number()) is None else number
        else:
            values = [each.outcome() if is_lazy(each) else each for each in operands]
            failed = next((each for each in values if not isinstance(each, Plain)), None)
            try:
                self._outcome = failed or self._operation(*values)
            except ArithmeticError as error:
                self._outcome = error
        self._is_done = True
        self._fetch, self._operands = None, ()
        return self._outcome

    def value(self) -> Plain:
        if not self._is_done:
            with _lock:
                _wait_for(self)
        if isinstance(outcome := self.outcome(), Plain):
            return outcome
        if isinstance(outcome, Exception):
            raise outcome
        outcome.raise_failure()

    def __getattr__(self, name: str) -> Any:
        getattr(self.plain_type, name)  # A probe for some other attribute need not wait.
        return getattr(self.value(), name)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[Plain]]:
        return self.plain_type, (self.value(),)

    def __copy__(self) -> "LazyNumber":
        return self

    def __deepcopy__(self, memo: object) -> "LazyNumber":
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.array(self.value(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        """NumPy promotes a number of Python's less than an array of one."""
        return self.__torch_function__(getattr(ufunc, method), (), arguments, keywords)

    def __array_function__(
        self, function: Any, types: object, arguments: Any, keywords: Any
    ) -> Any:
        return self.__torch_function__(function, types, arguments, keywords)

    def __conform__(self, protocol: object) -> Plain:  # For sqlite3.
        return self.value()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = arguments, keywords or {}
        if (plain := with_values(given)) is given:  # It is in a container that we do not know.
            return NotImplemented
        return function(*plain[0], **plain[1])


class LazyFloat(LazyNumber):
    __slots__ = ()
    plain_type = float


class LazyInt(LazyNumber):
    __slots__ = ()
    plain_type = int


def is_lazy(thing: object) -> bool:
    return type(thing) is LazyFloat or type(thing) is LazyInt


def lazy_number(fetch: Fetch, is_float: bool) -> LazyNumber:
    return _queued((LazyFloat if is_float else LazyInt)(fetch))


def _queued(number: LazyNumber) -> LazyNumber:
    with _lock:
        if len(_pending) >= MAX_PENDING:
            _wait_for(_pending[MAX_PENDING // 2])
        _pending.append(number)
        while _pending and _pending[0].is_due():
            _finish_first()
    return number


def _finish_first() -> None:
    first = _pending[0]
    first.outcome()
    if _pending and _pending[0] is first:  # A signal handler may have been here meanwhile.
        _pending.popleft()


def _wait_for(number: LazyNumber) -> None:
    """Answers come in order, so one wait for the newest serves all before it."""
    queue = list(_pending)
    count = next((n + 1 for n, each in enumerate(queue) if each is number), 0)
    any(each.await_answer() for each in reversed(queue[:count]))
    for each in queue[:count]:
        if _pending and _pending[0] is each:
            _finish_first()


def with_values(thing: Any, _seen: dict[int, Any] | None = None) -> Any:
    """Put its value in the place of each lazy number, also inside lists, tuples and dicts.

    What holds none is returned as it is. The rest is copied.
    """
    if is_lazy(thing):
        return thing.value()
    if not isinstance(thing, list | tuple | dict | slice | collections.deque):
        return thing
    seen = {} if _seen is None else _seen
    if id(thing) not in seen:
        seen[id(thing)] = thing
        old = _parts_of(thing)
        new = [with_values(part, seen) for part in old]
        if any(map(operator.is_not, old, new)):
            seen[id(thing)] = _rebuilt(thing, new)
    return seen[id(thing)]


def _parts_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    if isinstance(container, slice):
        return [container.start, container.stop, container.step]
    return list(container)


def _rebuilt(container: Any, parts: list[Any]) -> Any:
    if isinstance(container, slice):
        return slice(*parts)
    if isinstance(container, tuple):
        make: Callable[[Iterable[Any]], Any] = getattr(container, "_make", type(container))
        return make(parts)
    twin = copy.copy(container)
    twin.clear()
    if isinstance(twin, list | collections.deque):
        twin.extend(parts)
    else:
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            twin[key] = value
    return twin


def _forced(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return function(*(each.value() if is_lazy(each) else each for each in operands))

    return method


def _deferred(operation: Callable[..., Any]) -> Callable[..., Any]:
    divides = operation in (operator.truediv, operator.floordiv, operator.mod)

    def method(*operands: Any) -> Any:
        kinds = {each.plain_type if is_lazy(each) else type(each) for each in operands}
        # A division by zero must raise at its own line.
        if not kinds <= {bool, int, float} or (
            divides and (is_lazy(operands[1]) or not operands[1])
        ):
            return _forced(operation)(*operands)
        is_float = float in kinds or operation is operator.truediv
        return _queued((LazyFloat if is_float else LazyInt)(None, operation, operands))

    return method


def _reflected(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: method(other, self)


def _add_methods() -> None:
    binary = {
        name: _deferred(getattr(operator, name))
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
    }
    # The type of a power depends on its operands' values.
    binary |= {"pow": _forced(pow), "divmod": _forced(divmod)}
    bitwise = ("and", "or", "xor", "lshift", "rshift")
    binary |= {name: _forced(getattr(operator, f"__{name}__")) for name in bitwise}
    methods = binary | {f"r{name}": _reflected(method) for name, method in binary.items()}
    methods |= {name: _deferred(getattr(operator, name)) for name in ("neg", "pos", "abs")}
    comparisons = ("eq", "ne", "lt", "le", "gt", "ge", "invert")
    needing_values = (
        *(getattr(operator, name) for name in comparisons),
        *(bool, int, float, complex, str, repr, format, hash, round),
        *(math.floor, math.ceil, math.trunc),
    )
    methods |= {function.__name__: _forced(function) for function in needing_values}
    for name, method in methods.items():
        setattr(LazyNumber, f"__{name}__", method)
    LazyInt.__index__ = _forced(operator.index)  # type: ignore[attr-defined]
    for kind, tower in ((LazyFloat, numbers.Real), (LazyInt, numbers.Integral)):
        tower.register(kind)
        kind.__name__ = kind.__qualname__ = f"lazy {kind.plain_type.__name__} of --lazy-reads"


_add_methods()
