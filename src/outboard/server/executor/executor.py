"""Run a session's commands, in order."""

from collections.abc import Callable
from typing import Any, get_args

import torch

from outboard.errors import ProtocolError
from outboard.server.backends.attention_seeds import move_seeds_as_needed
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.commands import kernel_choice, torch_settings
from outboard.server.commands.events import EventCommand, Events
from outboard.server.commands.generators import GeneratorCommand, Generators
from outboard.server.commands.replies import Replies
from outboard.server.commands.transfers import Transfers
from outboard.server.commands.tuning import Setting, Tuning
from outboard.server.executor.calls import Context
from outboard.server.executor.captures import Capture, StepFailed
from outboard.server.executor.discovery import discover, try_on_zeros
from outboard.server.executor.failures import Failures
from outboard.server.executor.plan import Plan
from outboard.server.executor.saved import RESERVE_LOST, SavedExecutor, find_reserves
from outboard.server.groups.membership import Groups
from outboard.server.memory.cache_writer import CacheWriter
from outboard.server.memory.saving import Numbering
from outboard.server.memory.spares import Reusable
from outboard.server.memory.storages import Poisoned, Storages, Views
from outboard.server.memory.upload_cache import UploadCache
from outboard.server.operations.compiled import Graphs
from outboard.server.operations.own import own_kernels
from outboard.server.operations.triton_kernels import TritonKernels
from outboard.wire import messages, plans
from outboard.wire.caching import KeepCommand
from outboard.wire.commands import Command, Request
from outboard.wire.frames import Kind
from outboard.wire.groups import GroupCommand
from outboard.wire.kernels import KernelCommand
from outboard.wire.messages import Failure

_NO_PLANS: dict[int, Plan] = {}


class Executor:
    def __init__(
        self, backend: Backend, replies: Replies, cache: UploadCache | None = None
    ) -> None:
        self.last_command = 0
        self.on_new_budget: Callable[[], None] = lambda: None
        self._backend, self._replies = backend, replies
        self._storages, self._graphs = Storages(), Graphs(backend)
        self._generators, self._events = Generators(backend), Events(backend)
        self._tuning = Tuning(backend, lambda: self.on_new_budget())
        self._triton, self.groups = TritonKernels(backend), Groups(backend)
        self._cache_writer = CacheWriter(backend, self._storages, cache)
        self._context = Context(
            backend,
            self._storages,
            self._generators,
            own_kernels(self._graphs, self._triton, self.groups),
        )
        self.transfers = Transfers(backend, self._storages, replies)
        self._failures = Failures(backend, self._storages, replies, self.groups)
        self._plans: dict[int, Plan] = {}
        self._held: dict[int, list[Views]] = {}  # By the number of their plan.
        self._hold = self._failures.hold
        self._captures: dict[int, Capture] = {}
        self._handler_of = self._handlers()
        if unhandled := set(messages.COMMANDS) - self._handler_of.keys():
            raise TypeError(f"No handler runs {sorted(kind.__name__ for kind in unhandled)}.")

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
                views = None  # Free the memory now, and not at the next free.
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

    def save(self) -> tuple[SavedExecutor, list[torch.UntypedStorage]]:
        """Call this between two frames. It also returns the storages, whose bytes are left out."""
        numbering, storages = Numbering(self._backend), self._storages
        slots, pinned = numbering.save_all(storages.slots), numbering.save_all(storages.pinned)
        held = {plan: list(map(numbering.save, each)) for plan, each in self._held.items()}
        described = numbering.describe()
        return SavedExecutor(
            last_command=self.last_command,
            slots=slots,
            pinned=pinned,
            pins=dict(storages.pins),
            held=held,
            storages=described,
            reserves=find_reserves(storages.slots, self._plans.values()),
            plans={number: plan.save() for number, plan in self._plans.items()},
            captures={number: capture.save() for number, capture in self._captures.items()},
            graphs=self._graphs.save(),
            groups=self.groups.save(),
            triton=self._triton.save(),
            generators=self._generators.save(),
            events=self._events.save(),
            hold=self._hold.save(),
            settings=torch_settings.followed(),
            tuning=self._tuning.save({0, *(each.device or 0 for each in described)}),
            moves_seeds=bool(move_seeds_as_needed.cache_info().currsize),
        ), numbering.storages

    def restore(self, saved: SavedExecutor, is_same_model: bool) -> list[torch.UntypedStorage]:
        """Call this on a new executor. It returns the storages, for the caller to fill."""
        self._tuning.restore(saved.tuning)
        numbering, storages = Numbering(self._backend, saved.storages), self._storages
        self.last_command = saved.last_command
        storages.slots.update(numbering.restore_all(saved.slots))
        storages.pinned.update(numbering.restore_all(saved.pinned))
        storages.pins.update(saved.pins)
        for slot in () if is_same_model else saved.reserves:
            storages.poison(slot, RESERVE_LOST)
        self._held = {plan: list(map(numbering.restore, each)) for plan, each in saved.held.items()}
        self._plans = {n: plan.restore(self._context) for n, plan in saved.plans.items()}
        self._captures = {n: Capture.restore(c, self._context) for n, c in saved.captures.items()}
        self._graphs.restore(*saved.graphs)
        for joined in saved.groups:
            self.groups.perform(joined)
        for command in saved.triton:
            self._triton.perform(command)
        self._generators.restore(saved.generators)
        self._events.restore(saved.events)
        self._hold.restore(saved.hold)
        torch_settings.follow(saved.settings)
        if saved.moves_seeds:
            move_seeds_as_needed()
        return numbering.storages

    def _plan_finder(self) -> Callable[[int], Plan | None]:
        """During a hold, return a finder that always misses, so the hot path needs no test."""
        return _NO_PLANS.get if self._hold.failure else self._plans.get

    def _run_slowly(self, entry: list[Any], number: int) -> None:
        plan = self._plans.get(entry[0]) if entry and entry[0].__class__ is int else None
        if plan is None:
            return self._run_command(messages.to_command(entry), number)
        try:
            self._admit(plan.operation, number)
        except Poisoned as error:
            return self._failures.poison_results(plan, entry, number, error.failure)
        try:
            plan.run(entry)
        except Exception as error:
            self._recover(plan, entry, number, error)

    def _admit(self, operation: plans.Operation, number: int) -> None:
        """A call that only overwrites, as loading a checkpoint does, may run during a hold."""
        changes_state = bool(operation.states) and not operation.overwrites
        self._hold.admit(number, operation.phase, changes_state)

    def drop_spares(self) -> None:
        self._storages.spares.clear()

    def _recover(self, plan: Plan, entry: list[Any], number: int, error: Exception) -> None:
        if isinstance(error, Poisoned):
            try:
                with self._failures.reallocating_overwritten(
                    plan.operation, entry[1 : plan.first_output]
                ) as reallocated:
                    if reallocated:
                        return plan.run(entry)
            except Exception as second_error:
                error = second_error
        self._failures.poison_results(
            plan, entry, number, self._failures.report(plan.operation.name, number, error)
        )

    def _run_command(self, command: Command, number: int) -> None:
        reply: messages.Reply | None
        try:
            reply = self._handler_of[type(command)](command, number)
        except (ProtocolError, DeviceBroken):
            raise
        except Exception as error:
            reply = self._command_failed(command, number, error)
        if isinstance(command, Request):
            body = messages.encode(reply or messages.Done())
            self._replies.send(Kind.REPLY, body, number, int(isinstance(reply, Failure)))
            self._replies.flush()

    def _command_failed(self, command: Command, number: int, error: Exception) -> Failure:
        match command:
            case messages.Call():
                failure = self._failures.report(command.operation.name, number, error)
                # Kernels check their arguments and allocate before they write. The caller gets
                # this error at the call, and may go on with its tensors as on a local GPU.
                is_untouched = command.expects_failure or failure.kind == "OutOfMemoryError"
                if not command.is_trial and (isinstance(error, Poisoned) or not is_untouched):
                    self._failures.poison_written(
                        command.operation, command.operands, number, failure
                    )
                return failure
            case messages.Reserve():
                return self._failures.report(command.operation, number, error)
            case messages.Replay() if capture := self._captures.get(command.number):
                activity, cause = command.activity, error
                if isinstance(error, StepFailed):
                    activity, cause = error.activity, error.error
                failure = self._failures.report(activity, number, cause)
                capture.poison_written(failure)
                self._hold.note_poison(failure, plans.Phase.BACKWARD)
                if capture.state:
                    self._hold.note_skipped(failure, number, capture.state)
                return failure
        if command.is_vital:
            raise ProtocolError(f"{type(command).__name__} failed: {error}") from error
        failure = self._failures.report(command.activity, number, error)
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
            m.Write: lambda c, _: self.transfers.write(c),
            m.Read: self.transfers.read,
            m.Poison: self.transfers.poison_upload,
            m.Define: lambda c, _: self._define(c),
            m.Forget: lambda c, _: self._forget(c.plan),
            m.Call: self._call,
            m.Adopt: lambda c, _: storages.slots.update(
                zip(c.slots, self._held.pop(c.plan), strict=True)
            ),
            m.Configure: lambda c, _: torch_settings.follow(c),
            m.Synchronize: lambda c, _: backend.synchronize(),
            m.Memory: lambda c, _: self._measure(c),
            m.Reserve: lambda c, _: self._reserve(c),
            m.ChooseAttention: lambda c, _: m.Done(
                kernel_choice.choose_attention(c, backend.device(c.device))
            ),
            m.ChooseBatchNorm: lambda c, _: m.Done(
                kernel_choice.choose_batch_norm(c, backend.device(0))
            ),
            m.ChooseRnn: lambda c, _: m.Done(kernel_choice.choose_rnn(c, backend.device(c.device))),
            m.DefineGraph: lambda c, _: graphs.define(c.number, c.graph),
            m.DropGraph: lambda c, _: graphs.drop(c.number),
            m.ReportCompiling: lambda c, _: graphs.report(),
            m.DefineCapture: self._capture,
            m.Replay: self._replay,
            m.ResumeUpdates: lambda c, _: self._hold.end(),
            m.Inherit: self._inherit,
            m.DropCapture: lambda c, _: self._drop_capture(c.number),
            **dict.fromkeys(get_args(KernelCommand), lambda c, _: self._triton.perform(c)),
            **dict.fromkeys(get_args(GroupCommand), lambda c, _: self.groups.perform(c)),
            **dict.fromkeys(get_args(Setting), lambda c, _: self._tuning.perform(c)),
            **dict.fromkeys(get_args(GeneratorCommand), lambda c, _: self._generators.perform(c)),
            **dict.fromkeys(get_args(EventCommand), lambda c, _: self._events.perform(c)),
            **dict.fromkeys(get_args(KeepCommand), lambda c, _: self._cache_writer.perform(c)),
        }

    def _measure(self, command: messages.Memory) -> messages.MemoryUse:
        self.drop_spares()
        return self._tuning.measure(command)

    def _reserve(self, command: messages.Reserve) -> messages.Done:
        self.drop_spares()
        return messages.Done(
            self._backend.reserve(command.device, command.sizes_bytes, command.live_bytes)
        )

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
        capture.replay(self._captures.values())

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
        step = None
        failure = Failure(number, command.activity, "RuntimeError", "the program gave up.")
        try:
            if command.entries is not None:
                capture = Capture(command, self._plans, self._context)
                capture.record(self._captures.values())
                self._captures[command.number] = capture
                self.on_new_budget()
                return None
        except ProtocolError:
            raise
        except Poisoned as error:
            failure = error.failure
        except StepFailed as error:
            step, failure = error.step, self._failures.describe(error.activity, number, error.error)
        except Exception as error:
            failure = self._failures.describe(command.activity, number, error)
        for slot, size_bytes in command.results:
            self._storages.poison(slot, failure, size_bytes)
        return messages.NotCaptured(failure, step)

    def _call(self, command: messages.Call, number: int) -> messages.Called:
        if command.is_trial:
            return try_on_zeros(command, self._context)
        self._admit(command.operation, number)
        with self._failures.reallocating_overwritten(
            command.operation, command.operands
        ) as poisons:
            reply, held = discover(command, self._context)
        if poisons and reply.resizes:  # So it wrote only a part, and the rest has no value.
            self._storages.slots.update(poisons)
            for slot in poisons:
                self._storages.check_value(slot)
        if held:
            self._held[command.plan] = held
        return reply
