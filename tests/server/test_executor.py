"""The executor, driven by commands with no client and no socket."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outboard.errors import ProtocolError
from outboard.server.backends.cpu import CpuBackend
from outboard.server.executor.executor import Executor
from outboard.server.operations.compiled import Graphs
from outboard.server.operations.own import own_kernels
from outboard.wire import messages, plans
from outboard.wire.frames import Kind
from outboard.wire.own_operations import OWN_OPERATIONS
from outboard.wire.plans import Layout

FLOAT = plans.DTYPE_NAMES.index("float32")
GRID = Layout(FLOAT, (2, 3), (3, 1))
PLAN = messages.FIRST_PLAN


class Session:
    """Starts with the numbers 0 to 5 in slot 0."""

    def __init__(self):
        self.executor, self.sent = Executor(CpuBackend(1, None), self), []
        self.run(
            messages.Allocate(0, 24), messages.Write(0, 0, 24, torch.arange(6.0).numpy().tobytes())
        )

    def send(self, kind, body=b"", subject=0, offset=0):
        self.sent.append((kind, bytes(body)))

    def flush(self):
        pass

    def run(self, *entries):
        with torch.inference_mode():
            self.executor.run(messages.decode_entries(messages.encode(entries)))

    def read(self, slot):
        """Return six floats, or the failure's text."""
        self.sent.clear()
        self.run(messages.Read(slot, 0, 24))
        if self.sent[0][0] is Kind.DOWNLOAD:
            return memoryview(self.sent[0][1]).cast("f").tolist()
        return messages.decode_reply(self.sent[-1][1]).text


def define(op, arguments, output, **traits):
    operation = plans.Operation(
        op.name(), plans.schema_digest(str(op._schema)), arguments, **traits
    )
    return messages.Define(PLAN, operation, (output,))


@pytest.fixture
def session():
    return Session()


def test_other_strides_than_predicted_are_repaired_at_every_call(session):
    session.run(define(torch.ops.aten.neg.default, (GRID,), Layout(FLOAT, (2, 3), (1, 2))))
    for slot in (1, 2, 3):
        session.run([PLAN, 0, slot])
        assert session.read(slot) == [0, -3, -1, -4, -2, -5]


@pytest.mark.parametrize("wrong", [Layout(FLOAT, (3, 2), (2, 1)), Layout(3, (2, 3), (3, 1))])
def test_another_shape_or_dtype_than_predicted_is_an_error(session, wrong):
    session.run(define(torch.ops.aten.neg.default, (GRID,), wrong), [PLAN, 0, 1])
    assert f"returned float32[2, 3] where PyTorch's meta kernel predicts {wrong}" in session.read(1)


def test_a_shape_that_changes_after_a_good_call_is_an_error(session):
    arguments = (plans.Number("f"), None, None, plans.Device(), None)
    session.run(define(torch.ops.aten.arange.default, arguments, Layout(FLOAT, (6,), (1,))))
    session.run([PLAN, 6.0, 1], [PLAN, 6.0, 1], [PLAN, 7.0, 2])
    assert session.read(1) == [0, 1, 2, 3, 4, 5] and "returned float32[7]" in session.read(2)


def test_a_result_that_aliases_its_input_is_copied(session):
    session.run(define(torch.ops.aten.alias.default, (GRID,), GRID), [PLAN, 0, 1], [PLAN, 0, 2])
    session.run(messages.Write(0, 0, 24, bytes(24)))
    assert session.read(1) == session.read(2) == [0, 1, 2, 3, 4, 5]


def test_an_out_argument_that_the_kernel_resizes_unforeseen_is_an_error(session):
    arguments = (GRID, Layout(FLOAT, (0,), (1,)))
    plan = define(torch.ops.aten.neg.out, arguments, plans.Same(1), writes=(1,), overwrites=True)
    session.run(messages.Allocate(1, 24), plan, [PLAN, 0, 1])
    assert "changed the layout" in session.read(1)


@pytest.mark.parametrize(
    ("layout", "operand", "complaint"),
    [
        (GRID, [0, 1], "out of bounds"),
        (Layout(FLOAT, (2, 3), (4, 1)), 0, "out of bounds"),
        (Layout(7, (2, 3), (3, 1)), 0, "reaches byte 48 of a storage that has 24"),
        (GRID, 5, "no storage in slot 5"),
        (GRID, [5, 1], "no storage in slot 5"),
    ],
)
def test_an_operand_outside_its_storage_is_refused(session, layout, operand, complaint):
    session.run(define(torch.ops.aten.neg.default, (GRID,), GRID), [PLAN, 0, 1])
    session.run(define(torch.ops.aten.neg.default, (layout,), GRID), [PLAN, operand, 1])
    assert complaint in session.read(1)


@pytest.mark.parametrize(
    "name", ["aten::from_file", "aten::save", "aten::set_.source_Tensor", "os.system"]
)
def test_operations_that_do_not_compute_are_refused(session, name):
    session.run(messages.Define(PLAN, plans.Operation(name, 0, ()), (GRID,)), [PLAN, 1])
    assert "Run it on the CPU" in session.read(1)


def test_a_freed_slot_and_a_forgotten_plan_are_gone(session):
    session.run(define(torch.ops.aten.neg.default, (GRID,), GRID), messages.Forget(PLAN), 0)
    assert "no storage in slot 0" in session.read(0)
    with pytest.raises(ProtocolError):
        session.run([PLAN, 0, 1])


# The fuzzer names only operations whose kernels check their own arguments: for others, a client
# that has the token is trusted as a local program would be.
SAFE = [
    getattr(getattr(torch.ops.aten, name), overload)
    for name, overload in [
        ("neg", "default"),
        ("add_", "Tensor"),
        ("cat", "default"),
        ("neg", "out"),
    ]
]
small = st.integers(0, 3)
sizes = st.lists(st.integers(0, 7) | st.just(2**62), max_size=3).map(tuple)
layouts = st.just(GRID) | st.builds(Layout, st.sampled_from([0, 4, 6, 9]), sizes, sizes, small)
lists_of_layouts = st.builds(plans.Tensors, st.lists(layouts | st.none(), max_size=2).map(tuple))
junk = st.recursive(
    small | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.none() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
parts = layouts | lists_of_layouts | st.none() | st.builds(plans.Constant, junk)


@st.composite
def operations(draw):
    op = draw(st.sampled_from(SAFE))
    count = len(op._schema.arguments) + draw(st.sampled_from([0, 0, 0, 1]))
    arguments = tuple(draw(parts | st.just(plans.Number("f"))) for _ in range(count))
    writes = tuple(i for i, a in enumerate(op._schema.arguments) if a.alias_info)
    digest = plans.schema_digest(str(op._schema))
    return plans.Operation(
        op.name(), digest, arguments, writes, op is SAFE[-1], draw(st.booleans())
    )


entries = st.one_of(
    st.builds(messages.Define, st.just(PLAN), operations(), st.lists(parts, max_size=2).map(tuple)),
    st.lists(small | junk, max_size=4).map(lambda operands: [PLAN, *operands]),
    st.builds(messages.Call, small, operations(), st.lists(small | junk, max_size=3)),
    st.builds(messages.Adopt, small, st.lists(small, max_size=2).map(tuple)),
    st.builds(messages.Allocate, small, st.sampled_from([0, 24, 2**62])),
    st.builds(messages.ResizeStorage, small, st.sampled_from([0, 8, 2**62])),
    st.builds(
        messages.Write, small, st.integers(0, 30), st.integers(0, 30), st.binary(max_size=30)
    ),
    st.builds(messages.Read, small, st.integers(0, 2**63 - 1), st.integers(0, 30)),
    st.builds(messages.SetGeneratorState, small, st.binary(max_size=9)),
    st.builds(messages.Poison, small),
    small,
)


@settings(max_examples=1500)
@given(st.lists(entries, min_size=1, max_size=8))
def test_any_commands_are_refused_or_leave_the_session_working(commands):
    session = Session()
    try:
        session.run(*commands)
    except ProtocolError as error:
        assert str(error)
        return
    session.run(messages.Allocate(8, 24), messages.Write(8, 0, 24, bytes(24)))
    session.run(define(torch.ops.aten.exp.default, (GRID,), GRID), [PLAN, 8, 9])
    assert session.read(9) == [1] * 6


def test_a_command_with_no_handler_stops_the_session_from_starting(monkeypatch):
    monkeypatch.setattr(messages, "COMMANDS", (*messages.COMMANDS, messages.Done))
    with pytest.raises(TypeError, match=r"No handler runs \['Done'\]"):
        Executor(CpuBackend(1, None), None)


def test_each_of_outboards_own_operations_has_a_kernel():
    assert set(own_kernels(Graphs(None), Mock(), Mock())) == set(OWN_OPERATIONS)
