"""Flex attention agrees with attention that is written out, eager and compiled."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import rgpu
import rig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]
pytestmark.append(pytest.mark.filterwarnings("error:.*uncompiled"))
HEADS = 4


def attend(q, k, v, slopes, documents, mask):
    def score_mod(score, batch, head, row, column):
        return score.tanh() + slopes[head] * (column - row)

    flags = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    out, extra = flex_attention(q.transpose(1, 2), k, v, score_mod, mask, **flags)
    return out.transpose(1, 2).flatten(2).sin(), extra.lse


def written_out(q, k, v, slopes, documents):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    at = torch.arange(len(documents))
    scores = (q.transpose(1, 2) @ k.mT / 4).tanh() + slopes[:, None, None] * (at - at[:, None])
    scores = scores.masked_fill((at > at[:, None]) | (documents != documents[:, None]), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2).sin(), scores.logsumexp(-1)


def with_gradients(function, device, length):
    torch.manual_seed(length)
    shapes = (2, length, HEADS, 16), (2, 2, length, 16), (2, 2, length, 16), (HEADS,)
    leaves = [torch.randn(shape).mul(0.3).to(device).requires_grad_() for shape in shapes]
    documents = (torch.arange(length) // 50).to(device)

    def mask_mod(batch, head, row, column):
        return (row >= column) & (documents[row] == documents[column])

    masks = (
        [] if device == "cpu" else [create_block_mask(mask_mod, None, None, length, length, device)]
    )
    out, lse = function(*leaves, documents, *masks)
    return out, lse, torch.autograd.grad(out.square().sum() + lse.sum(), leaves)


@pytest.mark.parametrize("compiler", [None, "eager", "inductor"])
def test_masks_scores_and_gradients(compiler):
    torch.compiler.reset()
    backend = compiler and rgpu.compile_backend(compiler)
    function = torch.compile(attend, backend=backend, fullgraph=True) if compiler else attend
    for length in (140, 200) if compiler == "eager" or rig.IS_FULL else (140,):
        expected = with_gradients(written_out, "cpu", length)
        rig.assert_close(with_gradients(function, "rgpu", length), expected, rtol=2e-3, atol=2e-3)


def test_a_compiled_call_is_one_message_and_keeps_no_scores():
    torch.compiler.reset()
    q, compiled = torch.randn(1, 1, 2048, 16).to("rgpu"), torch.compile(flex_attention)
    compiled(q, q, q)
    torch.rgpu.reset_peak_memory_stats()
    before = torch.rgpu.memory_allocated()
    with rig.counting() as added:
        out = compiled(q, q, q)
    assert added["messages"] < 20 and added["waits"] == 0
    assert torch.rgpu.max_memory_allocated() - before < 2048 * 2048
    rig.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))


def test_it_follows_autocast():
    q = torch.randn(1, 2, 16, 16).to("rgpu").requires_grad_()
    with torch.autocast("rgpu", torch.bfloat16):
        out = flex_attention(q, q, q)
        out.sum().backward()
    assert (out.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32)
