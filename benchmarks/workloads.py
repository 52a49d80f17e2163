"""What the benchmark times. Each workload builds a step, which returns a tensor to wait for."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from models import GPT, VOCABULARY, Shape, resnet18
from torch import Tensor

Step = Callable[[], Tensor]

TINY = Shape(layers=4, width=64, heads=4, context=32)
FUSED = Shape(layers=6, width=384, heads=6, context=256)  # 10.8M parameters.
PER_HEAD = Shape(layers=6, width=384, heads=6, context=256, fused=False)
DECODER = Shape(layers=6, width=384, heads=6, context=2048)
SMALL_OPERATIONS = 1000
GENERATED_TOKENS = 32
STEPS_PER_READ = 20


def _training(
    model: Any,
    x: Tensor,
    y: Tensor,
    device: str,
    read: bool = False,
    compiled: bool = False,
    bf16: bool = False,
    captured: bool = False,
) -> Step:
    model, x, y = model.to(device), x.to(device), y.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, capturable=captured)

    def forward() -> Tensor:
        return F.cross_entropy(model(x).flatten(0, -2), y.flatten())

    if bf16:
        forward = torch.autocast(torch.device(device).type, torch.bfloat16)(forward)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(
            forward, backend="rgpu" if device == "rgpu" else "inductor", dynamic=False
        )

    def step() -> Tensor:
        loss = forward()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if read:
            loss.item()
        return loss

    return _replaying(step, device) if captured else step


def _replaying(step: Step, device: str) -> Step:
    api = torch.get_device_module(device)
    with api.stream(api.Stream()):
        step()
    api.synchronize()
    graph = api.CUDAGraph()
    with api.graph(graph):
        loss = step()

    def replay(keeps_the_model: Step = step) -> Tensor:
        graph.replay()
        return loss

    return replay


def gpt(shape: Shape, batch: int, length: int, device: str, **how: bool) -> Step:
    x, y = torch.randint(VOCABULARY, (2, batch, length))
    return _training(GPT(shape), x, y, device, **how)


def gpt_on_new_batches(device: str) -> Step:
    model = GPT(TINY).to(device)
    optimizer, numbers = torch.optim.AdamW(model.parameters(), lr=3e-4), itertools.count(1)

    def step() -> Tensor:
        x, y = torch.randint(VOCABULARY, (2, 4, TINY.context))
        loss = F.cross_entropy(model(x.to(device)).flatten(0, -2), y.to(device).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if next(numbers) % STEPS_PER_READ == 0:
            loss.item()
        return loss

    return step


def resnet(device: str) -> Step:
    x, y = torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))
    return _training(resnet18(), x, y, device)


def decoding(device: str) -> Step:
    """One greedy token for each step, read by the host. The cache never has the same length."""
    model = GPT(DECODER).to(device).eval()
    caches: list[list[Tensor]] = [[] for _ in range(DECODER.layers)]
    token = torch.zeros(1, 1, dtype=torch.int64).to(device)

    @torch.no_grad()
    def step() -> Tensor:
        nonlocal token
        token = model(token, caches).argmax(-1)
        token.item()
        return token

    return step


def generating(device: str) -> Step:
    """Greedy decoding as Hugging Face does it. Each call's cache has lengths that are new."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device).eval()  # As distilgpt2 is.
    lengths = itertools.cycle(range(8, 500, GENERATED_TOKENS))
    count = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}

    def step() -> Tensor:
        prompt = torch.arange(100, 100 + next(lengths))[None].to(device)
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, pad_token_id=50256, **count)

    return step


def small_operations(device: str) -> Step:
    start, other = torch.zeros(16).to(device), torch.ones(16).to(device)

    def step() -> Tensor:
        x = start
        for _ in range(SMALL_OPERATIONS):
            x = x + other
        return x

    return step


def triton_launches(device: str) -> Step:
    from triton_launches import build

    return build(device, SMALL_OPERATIONS)


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[str], Step]
    gpu_target: float | None = None  # The most that outboard's time may be, as a share of native's.
    cpu_target: float | None = None
    is_heavy: bool = False  # A step takes a CPU seconds, so it runs there only when named.
    needs_cuda: bool = False
    needs_module: str = "torch"
    steps: int | None = None  # In a sample, for steps that differ. Otherwise time decides.
    with_peer: bool = True
    memory_target: float | None = None  # The most that its peak on a GPU may be, of native's.


WORKLOADS = {
    "tiny-gpt": Workload("Tiny GPT, 4×32", partial(gpt, TINY, 4, 32), cpu_target=1.3),
    "tiny-gpt-item": Workload("Tiny GPT, `.item()`", partial(gpt, TINY, 4, 32, read=True), 1.10),
    "tiny-gpt-batches": Workload(
        f"Tiny GPT, new batches, a read every {STEPS_PER_READ} steps", gpt_on_new_batches
    ),
    "heads-large": Workload(
        "GPT, module per head, 64×256", partial(gpt, PER_HEAD, 64, 256), 1.05, is_heavy=True
    ),
    "heads-small": Workload("GPT, module per head, 8×64", partial(gpt, PER_HEAD, 8, 64), 0.85),
    "fused-large": Workload(
        "GPT, fused attention, 64×256", partial(gpt, FUSED, 64, 256), 1.05, is_heavy=True
    ),
    "fused-small": Workload("GPT, fused attention, 8×64", partial(gpt, FUSED, 8, 64), 0.85),
    "fused-item": Workload(
        "GPT, fused attention, 8×64, `.item()`", partial(gpt, FUSED, 8, 64, read=True), 1.10
    ),
    "triton": Workload(
        f"{SMALL_OPERATIONS:,} Triton launches",
        triton_launches,
        needs_cuda=True,
        needs_module="triton",
        with_peer=False,
    ),
    "fused-captured": Workload(
        "GPT, fused attention, 8×64, replayed",
        partial(gpt, FUSED, 8, 64, captured=True),
        1.05,
        needs_cuda=True,
        with_peer=False,
    ),
    "resnet18": Workload("ResNet-18, batch 64", resnet, 1.05, is_heavy=True),
    "decoding": Workload("Decoding, per token", decoding, steps=20),
    "small-ops": Workload("1,000 small additions", small_operations),
    "tiny-compiled": Workload(
        "Tiny GPT, compiled", partial(gpt, TINY, 4, 32, compiled=True), 1.05, 1.05, with_peer=False
    ),
    "fused-compiled": Workload(
        "GPT, fused attention, 8×64, compiled",
        partial(gpt, FUSED, 8, 64, compiled=True),
        1.05,
        1.05,
        with_peer=False,
    ),
    "generate": Workload(
        f"GPT-2 of 6 layers, `generate`, {GENERATED_TOKENS} tokens",
        generating,
        1.25,
        1.25,
        steps=1,
        needs_module="transformers",
        with_peer=False,
    ),
    "bf16": Workload(
        "GPT, fused attention, 64×256, bf16 autocast",
        partial(gpt, FUSED, 64, 256, bf16=True),
        1.05,
        is_heavy=True,
        with_peer=False,
        memory_target=1.05,
    ),
}
