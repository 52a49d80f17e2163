import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rig
from outboard.errors import ProtocolError
from outboard.wire import messages, plans

counts = st.integers(0, 2**63 - 1)
scalars = (
    st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.complex_numbers(allow_nan=False)
)


@st.composite
def layouts(draw):
    dims = draw(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), max_size=3))
    return plans.Layout(6, tuple(size for size, _ in dims), tuple(step for _, step in dims))


def tuples_of(items):
    return st.lists(items, max_size=3).map(tuple)


arguments = st.one_of(
    st.none(),
    layouts(),
    st.builds(plans.Constant, scalars | st.text() | st.lists(st.integers(-9, 9))),
    st.builds(plans.Tensors, tuples_of(st.none() | layouts())),
    st.sampled_from([plans.Device(), plans.Generator(), plans.Number("f"), plans.HostScalar(7)]),
)
operations = st.builds(plans.Operation, st.text(), st.integers(0, 2**32), tuples_of(arguments))
commands = st.one_of(
    st.builds(messages.Allocate, counts, counts),
    st.builds(messages.Write, counts, counts, counts, st.binary()),
    st.builds(
        messages.Define, st.integers(messages.FIRST_PLAN, 999), operations, tuples_of(layouts())
    ),
    st.builds(messages.Call, counts, operations, st.lists(scalars)),
    st.builds(messages.Seed, counts, st.integers(0, 2**64 - 1)),
    st.just(messages.Synchronize()),
)
junk = st.recursive(scalars | st.none() | st.text() | st.binary(), st.lists, max_leaves=12)


@given(st.lists(commands, max_size=4))
def test_commands_come_back_as_they_were_sent(sent):
    entries = messages.decode_entries(messages.encode(sent))
    assert list(map(messages.to_command, entries)) == sent


@given(st.lists(scalars))
def test_operands_keep_their_type_and_every_digit(operands):
    [entry] = messages.decode_entries(messages.encode([[40, *operands]]))
    assert list(map(repr, entry[1:])) == list(map(repr, operands))


@given(st.binary(max_size=60) | st.lists(st.lists(junk), max_size=3).map(messages.encode))
def test_junk_is_refused_or_becomes_valid_commands(body):
    try:
        entries = [entry for entry in messages.decode_entries(body) if isinstance(entry, list)]
        found = list(map(messages.to_command, entries))
    except ProtocolError:
        return
    assert all(isinstance(command, messages.Command) for command in found)


@pytest.mark.parametrize(
    "body",
    [
        b"\x91" * 100_000 + b"\x00",
        b"\xdd\xff\xff\xff\xff",
        b"\x91\x91\xd4\x07\x00",
        b"\x91\x91\xa1\xff",
    ],
    ids=["deep", "long", "extension", "not-utf8"],
)
def test_hostile_frames_are_refused(body):
    with pytest.raises(ProtocolError, match="malformed"):
        messages.decode_entries(body)


@given(layouts())
def test_span_and_density_agree_with_counting_the_elements(layout):
    places = [
        sum(i * step for i, step in zip(index, layout.strides, strict=True))
        for index in itertools.product(*map(range, layout.sizes))
    ]
    assert layout.span == max(places, default=-1) + 1
    assert layout.is_dense == (sorted(places) == list(range(len(places))))


def test_a_command_cannot_take_the_number_of_a_plan():
    source = """
        from outboard.wire.commands import Request
        class Late(Request, frozen=True, tag={}): ...
        import outboard.wire.messages
    """
    assert rig.python(source.format(messages.FIRST_PLAN - 1)).returncode == 0
    assert "Raise FIRST_PLAN" in rig.python(source.format(messages.FIRST_PLAN)).stderr
