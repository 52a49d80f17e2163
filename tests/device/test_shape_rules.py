"""What is predicted without a meta kernel is what the meta kernel or the real one gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rig
from outboard.device.planning import prediction
from outboard.device.planning.shape_rules import RULES
from outboard.device.planning.traits import traits_of
from outboard.pytorch.layouts import layout_of
from outboard.wire import plans


@pytest.fixture
def no_meta_kernel(monkeypatch):
    """Those that are called are noted."""
    called, run_meta = [], prediction._run_meta
    monkeypatch.setattr(
        prediction,
        "_run_meta",
        lambda traits, *rest: called.append(traits.name) or run_meta(traits, *rest),
    )
    return called


ARANGES = [f"aten::arange{overload}" for overload in ("", ".start", ".start_step")]
ATTENTIONS = [name for name in RULES if "attention" in name]


def test_every_rule_is_tested_here():
    assert set(RULES) == {*ARANGES, *ATTENTIONS} and len(ATTENTIONS) == 4


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=3).filter(lambda b: b[2:] != [0]))
def test_arange(bounds):
    arguments = [*map(plans.Constant, bounds), None, None, plans.Device(), None]
    predicted = RULES[ARANGES[len(bounds) - 1]](None, arguments, None)
    assert predicted == ((layout_of(torch.arange(*bounds)),) if range(*bounds) else None)


@pytest.mark.parametrize("name", ATTENTIONS)
@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=3, max_size=3),
    queries=st.sampled_from([1, 5]),
    is_transposed=st.booleans(),
)
def test_attention_at_any_length_of_the_keys(name, lengths, queries, is_transposed):
    traits = traits_of(name)
    for length in lengths:
        sizes = [(2, 3, queries, 16), (2, 3, length, 16), (2, 3, length, 16)]
        order = [0, 2, 1, 3] if is_transposed else [0, 1, 2, 3]
        arguments = [layout_of(torch.empty_permuted(s, order, dtype=torch.half)) for s in sizes]
        for parameter in traits.schema.arguments[3:]:
            value = True if parameter.name == "compute_log_sumexp" else parameter.default_value
            arguments.append(None if value is None else plans.Constant(value))
        expected = prediction._run_meta(traits, arguments, [0] * 3)
        assert RULES[name](traits, arguments, lambda: expected.outputs) == expected.outputs  # noqa: B023


def test_decoding_needs_no_meta_kernel_after_its_first_tokens(no_meta_kernel):
    def decode(keys, tokens):
        for _ in range(tokens):
            position = torch.arange(keys.size(2), device="rgpu")
            scores = (keys[:, :, -1:] @ keys.transpose(2, 3) * 0.5 + (position >= 0)).softmax(-1)
            mixed = torch.nn.functional.scaled_dot_product_attention(scores @ keys, keys, keys)
            keys = torch.cat([keys, mixed], 2)
        return keys

    keys = decode(torch.ones(1, 2, 301, 8, device="rgpu"), 2)
    no_meta_kernel.clear()
    with rig.counting() as added:
        assert decode(keys, 5).shape == (1, 2, 308, 8)
    assert not no_meta_kernel and added["waits"] == 0 and added["plan_misses"] >= 30
