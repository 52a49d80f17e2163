"""Run a session's commands, in order.

A failure never ends in a value: it poisons what the command would have written, and whatever is
later computed from that. The client hears of each first failure once, and the session goes on.
The model's state is spared: see holding.py.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, get_args

import torch

from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend
from outboard.server.commands import choices, cuda_calls
from outboard.server.commands.state import EventCommand, Events, GeneratorCommand, Generators
from outboard.server.executor.calls import Context, tensor_operands
from outboard.server.executor.captures import Capture, StepFailed
from outboard.server.executor.discovery import discover, try_on_zeros
from outboard.server.executor.holding import Hold, is_spared, state_changed_by
from outboard.server.executor.plan import Plan
from outboard.server.memory.cache_writer import Keeper
from outboard.server.memory.layouts import Mispredicted
from outboard.server.memory.spares import Reusable
from outboard.server.memory.storages import Poisoned, Storages, Views
from outboard.server.memory.upload_cache import UploadCache
from outboard.server.operations.compiled import Graphs
from outboard.server.operations.sparse import run_sparse
from outboard.wire import messages, plans
from outboard.wire.caching import KeepCommand
from outboard.wire.frames import CHUNK_BYTES, Kind
from outboard.wire.graphs import GRAPH_OPERATION, SPARSE_OPERATION
from outboard.wire.messages import Failure

MAX_ERROR_CHARS = 4000
_USUAL_TYPES = (
    *(torch.OutOfMemoryError, torch.linalg.LinAlgError, torch.AcceleratorError),
    *(NotImplementedError, IndexError, TypeError, ValueError),
)
_NO_PLANS: dict[int, Plan] = {}
_UPLOADING, _CAPTURING = "Copying to the device", "Capturing a CUDA graph"
# What the user did, for a command that is not an operation.
_ACTIVITIES = {
    messages.Allocate: "Allocating a tensor",
    messages.ResizeStorage: "Resizing a tensor",
    messages.Write: _UPLOADING,
    messages.Read: "Copying from the device",
    messages.SetGeneratorState: "Setting a generator's state",
    messages.TimeEvents: "Timing events",
    messages.ChooseAttention: "aten::scaled_dot_product_attention",
    messages.ChooseBatchNorm: "aten::batch_norm",
    messages.ChooseRnn: "A recurrent layer",
    messages.Housekeeping: "A call of torch.cuda",
}
# Going on after one of these has failed would give wrong values, with no tensor to poison for them.
_VITAL = (
    *(messages.Define, messages.Adopt, messages.Configure),
    *(messages.Seed, messages.CopyGenerator, messages.Replay),
)


class Replies(Protocol):
    def send(
        self, kind: Kind, body: bytes | memoryview = ..., subject: int = ..., offset: int = ...
    ) -> None: ...

    def flush(self) -> None: ...


class DeviceBroken(Exception):
    """The device can run nothing more in this process, as after a device-side assert."""


class Executor:
    def __init__(
        self, backend: Backend, replies: Replies, cache: UploadCache | None = None
    ) -> None:
        self.last_command = 0
        self.on_new_budget: Callable[[], None] = lambda: None
        self._backend, self._replies = backend, replies
        self._storages, self._graphs = Storages(), Graphs(backend)
        self._generators, self._events = Generators(backend), Events(backend)
        self._keeper = Keeper(backend, self._storages, cache)
        own_kernels: Any = {
            GRAPH_OPERATION: self._graphs.kernel_for,
            SPARSE_OPERATION: lambda _: run_sparse,
        }
        self._context = Context(backend, self._storages, self._generators, own_kernels)
        self._plans: dict[int, Plan] = {}
        self._held: dict[int, list[Views]] = {}  # By the number of their plan.
        self._hold = Hold(lambda skipped: replies.send(Kind.FAILURE, messages.encode(skipped)))
        self._captures: dict[int, Capture] = {}
        self._handler_of = self._handlers()

    def run(self, entries: list[Any]) -> None:
        """Run the entries of one frame. This loop is the server's hot path."""
        free, find_plan = self._storages.slots.pop, self._plan_finder()
        spares, number = self._storages.spares, self.last_command
        for entry in entries:
            if entry.__class__ is int:
                if (views := free(entry, None)).__class__ is Reusable:
                    shelf = views.shelf
                    shelf.append(views)
                    spares.room_bytes -= shelf.block_bytes
                    if spares.room_bytes < 0:
                        spares.clear()
                views = None  # Its memory goes now, and not at the next free.
                continue
            number += 1
            try:
                plan = find_plan(entry[0])
            except (IndexError, TypeError):
                plan = None
            if plan is None:
                self._run_slowly(entry, number)
                find_plan = self._plan_finder()
                continue
            try:
                plan.run(entry)
            except Exception as error:
                self._recover(plan, entry, number, error)
                find_plan = self._plan_finder()
        self.last_command = number

    def _plan_finder(self) -> Callable[[int], Plan | None]:
        """In a hold it finds none, so that the hot path needs no test for one."""
        return _NO_PLANS.get if self._hold.failure else self._plans.get

    def _run_slowly(self, entry: list[Any], number: int) -> None:
        plan = self._plans.get(entry[0]) if entry and entry[0].__class__ is int else None
        if plan is None:
            return self._obey(messages.to_command(entry), number)
        try:
            self._admit(plan.operation, number)
        except Poisoned as error:
            return self._spoil(plan, entry, number, error.failure)
        try:
            plan.run(entry)
        except Exception as error:
            self._recover(plan, entry, number, error)

    def _admit(self, operation: plans.Operation, number: int) -> None:
        """What only overwrites, as loading a checkpoint does, owes nothing to the failed step."""
        changes_state = bool(operation.states) and not operation.overwrites
        self._hold.admit(number, operation.phase, changes_state)

    def drop_spares(self) -> None:
        self._storages.spares.clear()

    def store(self, slot: int, offset: int, size: int, fill: Callable[[memoryview], None]) -> None:
        """Take the body of an UPLOAD frame."""
        if self._storages.is_poisoned(slot):
            fill(memoryview(bytearray(size)))
            return
        try:
            storage = self._storages.span(slot, offset, size)
        except ValueError as error:
            raise ProtocolError(f"An upload does not fit: {error}.") from error
        try:
            self._backend.store(storage, offset, size, fill)
        except RuntimeError as error:  # The upload may be the first to meet a kernel's failure.
            raise DeviceBroken(_first_line(error)) from error

    def _recover(self, plan: Plan, entry: list[Any], number: int, error: Exception) -> None:
        if isinstance(error, Poisoned):
            try:
                with self._curing(plan.operation, entry[1 : plan.first_output]) as cured:
                    if cured:
                        return plan.run(entry)
            except Exception as second_error:
                error = second_error
        self._spoil(plan, entry, number, self._fail(plan.operation.name, number, error))

    def _spoil(self, plan: Plan, entry: list[Any], number: int, failure: Failure) -> None:
        self._poison_written(plan.operation, entry[1 : plan.first_output], number, failure)
        slots = entry[plan.first_output :]
        if len(slots) != len(plan.views) or not all(type(slot) is int for slot in slots):
            raise ProtocolError(f"A call of {plan.operation.name[:200]} has the wrong slots.")
        for slot, view in zip(slots, plan.views, strict=True):
            self._storages.poison(slot, failure, view.span_bytes)

    @contextlib.contextmanager
    def _curing(
        self, operation: plans.Operation, operands: Sequence[Any]
    ) -> Iterator[dict[int, Views]]:
        """If every poisoned operand is about to be overwritten whole, give each new memory.

        Yield what those slots held. They get it back if the block raises.
        """
        storages = self._storages
        sick = [t for t in tensor_operands(operation, operands) if storages.is_poisoned(t.slot)]
        if not operation.overwrites or not all(
            t.is_written and storages.fills(t.slot, t.view) for t in sick
        ):
            sick = []
        poisons = {tensor.slot: storages.slots[tensor.slot] for tensor in sick}
        try:
            for slot, _, view, _ in sick:
                storages.allocate(slot, view.span_bytes, self._backend.device(operation.device))
            yield poisons
        except Exception:
            storages.slots.update(poisons)
            raise

    def _poison_written(
        self, operation: plans.Operation, operands: Sequence[Any], number: int, failure: Failure
    ) -> None:
        try:
            tensors = list(tensor_operands(operation, operands))
        except (TypeError, ValueError, KeyError) as error:
            raise ProtocolError(f"A call of {operation.name[:200]} is malformed.") from error
        self._hold.note_poison(failure, operation.phase)
        if state := state_changed_by(operation):
            self._hold.note_skipped(failure, number, state)
        may_have_moved = failure.is_mispredicted and failure.command == number
        for nth, tensor in enumerate(tensors):
            is_kept = is_spared(operation, nth) and not (may_have_moved and operation.overwrites)
            if tensor.is_written and not is_kept:
                self._storages.poison(tensor.slot, failure)

    def _fail(self, activity: str, number: int, error: Exception) -> Failure:
        if isinstance(error, Poisoned):
            return error.failure
        failure = self._describe(activity, number, error)
        self._replies.send(Kind.FAILURE, messages.encode(failure), number)
        self._hold.begin(failure)
        return failure

    def _describe(self, activity: str, number: int, error: BaseException) -> Failure:
        try:
            self._backend.synchronize()
        except RuntimeError as fatal:
            raise DeviceBroken(_first_line(fatal)) from error
        kind = next((t.__name__ for t in _USUAL_TYPES if isinstance(error, t)), "RuntimeError")
        text = str(error).strip()[:MAX_ERROR_CHARS]
        if isinstance(error, MemoryError) or "DefaultCPUAllocator: " in text:
            # Libraries that shrink a batch look for CUDA's words.
            kind, text = "OutOfMemoryError", f"CUDA out of memory. (CPU test mode: {text})"
        if kind == "OutOfMemoryError":
            text = f"{text}\n{self._backend.holders()}".strip()
        return Failure(number, activity[:200], kind.lstrip("_"), text, type(error) is Mispredicted)

    def _obey(self, command: messages.Command, number: int) -> None:
        reply: messages.Reply | None
        try:
            reply = self._handler_of[type(command)](command, number)
        except (ProtocolError, DeviceBroken):
            raise
        except Exception as error:
            reply = self._command_failed(command, number, error)
        if isinstance(command, messages.REQUESTS):
            body = messages.encode(reply or messages.Done())
            self._replies.send(Kind.REPLY, body, number, int(isinstance(reply, Failure)))
            self._replies.flush()

    def _command_failed(self, command: messages.Command, number: int, error: Exception) -> Failure:
        match command:
            case messages.Call():
                failure = self._fail(command.operation.name, number, error)
                # Kernels check their arguments and allocate before they write. The caller gets
                # this error at the call, and may go on with its tensors as on a local GPU.
                is_untouched = command.doubted or failure.kind == "OutOfMemoryError"
                if not command.is_trial and (isinstance(error, Poisoned) or not is_untouched):
                    self._poison_written(command.operation, command.operands, number, failure)
                return failure
            case messages.Reserve():
                return self._fail(command.operation, number, error)
            case messages.Replay() if capture := self._captures.get(command.number):
                activity, cause = "Replaying a CUDA graph", error
                if isinstance(error, StepFailed):
                    activity, cause = error.activity, error.error
                failure = self._fail(activity, number, cause)
                capture.poison_written(failure)
                self._hold.note_poison(failure, plans.Phase.BACKWARD)
                if capture.state:
                    self._hold.note_skipped(failure, number, capture.state)
                return failure
        if isinstance(command, _VITAL):
            raise ProtocolError(f"{type(command).__name__} failed: {error}") from error
        failure = self._fail(_ACTIVITIES.get(type(command), "Waiting for work"), number, error)
        if isinstance(command, messages.Allocate | messages.ResizeStorage):
            self._storages.poison(command.slot, failure, command.size_bytes)
        elif isinstance(command, messages.Write):
            self._storages.poison(command.slot, failure)
        return failure

    def _handlers(self) -> dict[type, Callable[[Any, int], messages.Reply | None]]:
        """Each takes a command of its type, and that command's number."""
        backend, storages, graphs, m = self._backend, self._storages, self._graphs, messages
        return {
            m.Allocate: lambda c, _: storages.allocate(
                c.slot, c.size_bytes, backend.device(c.device)
            ),
            m.ResizeStorage: lambda c, _: storages.resize(c.slot, c.size_bytes),
            m.Write: lambda c, _: self._write(c),
            m.Read: self._read,
            m.Poison: self._poison_upload,
            m.Define: lambda c, _: self._define(c),
            m.Forget: lambda c, _: self._forget(c.plan),
            m.Call: self._call,
            m.Adopt: lambda c, _: storages.slots.update(
                zip(c.slots, self._held.pop(c.plan), strict=True)
            ),
            m.Configure: lambda c, _: choices.follow(c),
            m.ConfigureAllocator: lambda c, _: m.Done(backend.configure_allocator(c.settings)),
            m.Synchronize: lambda c, _: backend.synchronize(),
            m.Memory: lambda c, _: self._measure(c),
            m.Reserve: lambda c, _: self._reserve(c),
            m.ChooseAttention: lambda c, _: m.Done(
                choices.choose_attention(c, backend.device(c.device))
            ),
            m.ChooseBatchNorm: lambda c, _: m.Done(choices.choose_batch_norm(c, backend.device(0))),
            m.ChooseRnn: lambda c, _: m.Done(choices.choose_rnn(c, backend.device(c.device))),
            m.DefineGraph: lambda c, _: graphs.define(c.number, c.graph),
            m.DropGraph: lambda c, _: graphs.drop(c.number),
            m.ReportCompiling: lambda c, _: graphs.report(),
            m.DefineCapture: self._capture,
            m.Replay: self._replay,
            m.ResumeUpdates: lambda c, _: self._hold.end(),
            m.Inherit: self._inherit,
            m.LimitMemory: lambda c, _: self._limit(c),
            m.Housekeeping: lambda c, _: m.Done(cuda_calls.perform(c, backend.device(c.device))),
            m.DropCapture: lambda c, _: self._drop_capture(c.number),
            **dict.fromkeys(get_args(GeneratorCommand), lambda c, _: self._generators.perform(c)),
            **dict.fromkeys(get_args(EventCommand), lambda c, _: self._events.perform(c)),
            **dict.fromkeys(get_args(KeepCommand), lambda c, _: self._keeper.perform(c)),
        }

    def _poison_upload(self, command: messages.Poison, number: int) -> None:
        """The user has seen the interrupt, and hears of this only by reading the tensor."""
        text = "it was interrupted halfway. Copy the data again."
        self._storages.poison(command.slot, Failure(number, _UPLOADING, "RuntimeError", text))

    def _measure(self, command: messages.Memory) -> messages.MemoryUse:
        self.drop_spares()
        return self._backend.memory(command.device, command.action)

    def _reserve(self, command: messages.Reserve) -> messages.Done:
        self.drop_spares()
        return messages.Done(
            self._backend.reserve(command.device, command.sizes_bytes, command.live_bytes)
        )

    def _limit(self, command: messages.LimitMemory) -> messages.Done:
        fraction = self._backend.limit_memory(command.device, command.fraction)
        self.on_new_budget()
        return messages.Done(fraction)

    def _inherit(self, command: messages.Inherit, number: int) -> None:
        """State that is replaced, and not changed in place, keeps its value through a failure."""
        storages, slot = self._storages, command.slot
        if slot == command.source:
            self._hold.note_first_step()
        elif (failure := storages.failure_of(slot)) and not storages.is_poisoned(command.source):
            storages.copy(slot, command.source)
            self._hold.note_skipped(failure, number, command.state)

    def _replay(self, command: messages.Replay, number: int) -> None:
        capture = self._captures[command.number]
        self._hold.admit(number, capture.phase, bool(capture.state))
        capture.replay()

    def _define(self, command: messages.Define) -> None:
        if replaced := self._plans.get(command.plan):
            replaced.release()
        self._plans[command.plan] = Plan(command.operation, command.outputs, self._context)

    def _drop_capture(self, number: int) -> None:
        if capture := self._captures.pop(number, None):
            capture.release()

    def _forget(self, number: int) -> None:
        self._held.pop(number, None)
        if plan := self._plans.pop(number, None):
            plan.release()

    def _capture(self, command: messages.DefineCapture, number: int) -> messages.NotCaptured | None:
        step, failure = None, Failure(number, _CAPTURING, "RuntimeError", "the program gave up.")
        try:
            if command.entries is not None:
                capture = Capture(command, self._plans, self._context)
                pooled = (c.graph for c in self._captures.values() if c.pool == command.pool)
                capture.record(next(pooled, None))
                self._captures[command.number] = capture
                self.on_new_budget()
                return None
        except ProtocolError:
            raise
        except Poisoned as error:
            failure = error.failure
        except StepFailed as error:
            step, failure = error.step, self._describe(error.activity, number, error.error)
        except Exception as error:
            failure = self._describe(_CAPTURING, number, error)
        for slot, size_bytes in command.results:
            self._storages.poison(slot, failure, size_bytes)
        return messages.NotCaptured(failure, step)

    def _call(self, command: messages.Call, number: int) -> messages.Called:
        if command.is_trial:
            return try_on_zeros(command, self._context)
        self._admit(command.operation, number)
        with self._curing(command.operation, command.operands) as poisons:
            reply, held = discover(command, self._context)
        if poisons and reply.resizes:  # So it wrote only a part, and the rest has no value.
            self._storages.slots.update(poisons)
            for slot in poisons:
                self._storages.check_value(slot)
        if held:
            self._held[command.plan] = held
        return reply

    def _write(self, command: messages.Write) -> None:
        slot, data = command.slot, command.data
        if self._storages.is_poisoned(slot):
            if command.total_bytes != self._storages.size_bytes(slot):
                return
            self._storages.allocate(slot, command.total_bytes, self._backend.device(command.device))
        storage = self._storages.span(slot, command.offset_bytes, command.total_bytes)
        if len(data) > min(command.total_bytes, CHUNK_BYTES):
            raise ProtocolError("A Write has more data than it may.")

        def fill(target: memoryview) -> None:
            target[:] = data

        if data:
            self._backend.store(storage, command.offset_bytes, len(data), fill)
        else:
            self._backend.expect_upload(storage)

    def _read(self, command: messages.Read, number: int) -> None:
        storage = self._storages.span(command.slot, command.offset_bytes, command.size_bytes)
        for done in range(0, command.size_bytes, CHUNK_BYTES):
            size = min(CHUNK_BYTES, command.size_bytes - done)
            data = self._backend.load(storage, command.offset_bytes + done, size)
            self._replies.send(Kind.DOWNLOAD, data, number, done)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
