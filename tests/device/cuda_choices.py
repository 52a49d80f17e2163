"""A plain cuda program that saves what CUDA's host code chose. Usage: cuda_choices.py FILE.

Each case must give the same natively and under `outboard run`. Launches count only on the stand-in.
"""

import itertools
import json
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import rig

CASES = {}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def case(function):
    CASES[function.__name__] = function
    return function


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(sizes).to("cuda", dtype).requires_grad_()


def cost(step):
    """The launches and the synchronizations of a warm step."""
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    before = rig.panel().launches, rig.panel().synchronizations
    step()
    torch.cuda.synchronize()
    return rig.panel().launches - before[0], rig.panel().synchronizations - before[1]


def offset_of_the_generator():
    return torch.cuda.get_rng_state()[8:].view(torch.int64).item()


@case
def activations_can_be_offloaded_or_copied():
    hooks = (
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved),
    )
    kernels = [
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
        *(
            (kernel, torch.float16)
            for kernel in (
                SDPBackend.EFFICIENT_ATTENTION,
                SDPBackend.FLASH_ATTENTION,
                SDPBackend.CUDNN_ATTENTION,
            )
        ),
    ]
    found = []
    for hook, (kernel, dtype), p in itertools.product(hooks, kernels, (0, 0.25)):
        q = leaf(2, 2, 9, 16, dtype=dtype)
        with hook(), sdpa_kernel(kernel):
            mixed = F.scaled_dot_product_attention(q, q, q, dropout_p=p)
        found.append([mixed.grad_fn.name(), torch.autograd.grad(mixed.sum(), q)[0].cpu().stride()])
    for hook, (layer, x) in itertools.product(
        hooks, [(nn.LSTM(4, 4), leaf(5, 2, 4)), (nn.BatchNorm2d(4), leaf(2, 4, 3, 3))]
    ):
        with hook():
            y = layer.cuda()(x)[0]
        found.append(torch.autograd.grad(y.sum(), x)[0].cpu().stride())
    return found


@case
def attention_over_random_inputs():
    """The classes repeat, so a remembered choice that is too coarse shows."""
    dice, found = random.Random(0), []
    for _ in range(1500 if rig.IS_FULL else 250):
        dtype, width = dice.choice(FLOATS[::2]), dice.choice([8, 8, 12])
        batch, queries = dice.choice([1, 2, 2, 70_000]), dice.choice([1, 3, 5])
        keys, offset = dice.choice([1, queries, 6]), dice.choice([0, 0, 1, 8])
        q, k = (
            torch.empty(offset + batch * n * width, dtype=dtype, device="cuda")[offset:]
            .view(batch, 1, n, width)
            .requires_grad_()
            for n in (queries, keys)
        )
        mask = dice.choice([None, None, torch.ones(queries, keys, dtype=torch.bool, device="cuda")])
        options = {
            "dropout_p": dice.choice([0, 0.1, 0.5]),
            "is_causal": mask is None and dice.random() < 0.3,
        }
        choice = torch.ops.aten._fused_sdp_choice if not hasattr(torch, "rgpu") else _our_choice
        found.append(int(choice(q, k, k, mask, **options)))
    return found


def _our_choice(*tensors, **options):
    """What the composite asks. Some of these inputs would fail in the kernel, natively too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Chosen(Exception):
        pass

    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            for number, word in enumerate(("bmm", "flash", "efficient", "cudnn")):
                if word in op.name():
                    raise Chosen(number)
            return op(*args, **kwargs or {})

    try:
        with Stop():
            F.scaled_dot_product_attention(*tensors, **options)
    except Chosen as chosen:
        return chosen.args[0]


@case
def recurrent_layers_by_dtype_and_under_autocast():
    found = []
    for kind, dtype, lower in itertools.product(
        (nn.LSTM, nn.GRU, nn.RNN), FLOATS, (None, *FLOATS[1:])
    ):
        layer, x = kind(8, 8, 2).to("cuda", dtype), leaf(20, 2, 8, dtype=dtype)
        with torch.autocast("cuda", lower, enabled=lower is not None):
            y = layer(x)[0]
        found.append(
            [str(y.dtype), y.grad_fn.name(), str(torch.autograd.grad(y.sum(), x)[0].dtype)]
        )
    return found


@case
def recurrent_dropout_is_drawn_again_after_a_seeding_or_a_restore():
    layer, x, offsets = nn.LSTM(4, 4, 2, dropout=0.5).cuda(), leaf(3, 2, 4), []
    for restart in (
        lambda: torch.manual_seed(0),
        lambda: None,
        lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()),
        lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state().clone()),
        lambda: torch.Generator("cuda").manual_seed(1),
    ):
        restart()
        layer(x)
        offsets.append(offset_of_the_generator())
    return offsets


@case
def a_number_through_a_mask_does_not_synchronize():
    x = leaf(4, 6)
    mask, rows = x > 0, x[:, 0] > 0

    def assign(index, takes_gradient):
        y = x.clone() if takes_gradient else x.detach().clone()
        y[index] = 0
        return takes_gradient and y.sum().backward()

    indices = (mask, rows, (slice(None), mask[0]), (rows, ...))
    return [cost(lambda: assign(*how))[1] for how in itertools.product(indices, (False, True))]  # noqa: B023


@case
def softmax_under_autocast_casts_in_its_kernel():
    x = leaf(8, 8, dtype=torch.half)
    with torch.autocast("cuda"):
        return [cost(lambda f=f: f(x, -1).sum().backward()) for f in (F.softmax, F.log_softmax)]


@case
def weight_norm_in_half_at_many_sizes():
    layers = (
        nn.utils.parametrizations.weight_norm(nn.Conv1d(n, 4, 3).cuda().half(), dim=d)
        for n in (2, 3)
        for d in (0, 2)
    )
    return [
        str(layer(leaf(2, layer.in_channels, 5, dtype=torch.half)).cpu().dtype) for layer in layers
    ]


@case
def compiled_convolutions_keep_channels_last():
    found = []
    for layout, dims in (
        (torch.channels_last, 2),
        (torch.channels_last_3d, 3),
        (torch.contiguous_format, 2),
    ):
        kind = nn.Conv2d if dims == 2 else nn.Conv3d
        net = nn.Sequential(kind(8, 8, 3, padding=1), nn.ReLU(), kind(8, 8, 1)).to(
            "cuda", memory_format=layout
        )
        x = torch.empty(2, 8, *[4] * dims, device="cuda", memory_format=layout).requires_grad_()
        y = torch.compile(net, dynamic=False, backend=BACKEND)(x)
        found.append([y.stride(), torch.autograd.grad(y.sum(), x)[0].stride()])
    return found


@case
def a_compiled_channels_last_step_makes_no_extra_copies():
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()))
    net = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    x = torch.empty(2, 16, 8, 8, device="cuda", memory_format=torch.channels_last)
    compiled = torch.compile(lambda: net(x).sum(), dynamic=False)
    return cost(lambda: torch.autograd.grad(compiled(), [*net.parameters()]))


@case
def pinned_memory_is_pinned_however_it_is_made():
    return [tensor.is_pinned() for tensor in pinned_tensors()]


def pinned_tensors():
    x = leaf(4).detach()
    return [
        x.to("cpu", non_blocking=True),
        torch.empty(2, pin_memory=True),
        torch.empty_strided((2,), (2,), pin_memory=True),
        torch.zeros(2, pin_memory=True),
        torch.empty_like(x, device="cpu", pin_memory=True),
        torch.tensor([1], pin_memory=True),
        torch.ones(2).pin_memory(),
        torch.empty(0).set_(torch.ones(2).untyped_storage().pin_memory()),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    BACKEND = __import__("rgpu").compile_backend("eager") if hasattr(torch, "rgpu") else "aot_eager"
    results = {}
    for name, function in CASES.items():
        try:
            results[name] = function()
            torch.cuda.synchronize()
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
