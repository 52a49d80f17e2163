"""What the tools that watch the dispatcher see of a cuda program. It prints JSON, to compare.

`python watched.py NAME...` also takes those operations from PyTorch's database.
"""

import contextlib
import copy
import json
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import operator_database as database
import rig


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def fill_through_mask(x):
    x = x.clone()
    x[x > 0] = 0
    return x


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


# One for each way in which outboard replaces a kernel: a model, and its input's sizes and dtype.
MODELS = {
    "conv": (lambda: nn.Conv2d(2, 3, 2), (2, 2, 4, 4), torch.float32),
    "transposed_conv": (lambda: nn.ConvTranspose1d(2, 3, 2), (2, 2, 4), torch.float32),
    "batch_norm": (lambda: nn.BatchNorm2d(2), (2, 2, 4, 4), torch.float32),
    "instance_norm": (lambda: nn.InstanceNorm2d(2, affine=True), (2, 2, 4, 4), torch.float32),
    "lstm": (lambda: nn.LSTM(4, 3), (2, 2, 4), torch.float32),
    "gru": (lambda: nn.GRU(4, 3), (2, 2, 4), torch.float32),
    "lstm_cell": (lambda: nn.LSTMCell(4, 3), (2, 4), torch.float32),
    "softmax": (lambda: Calling(lambda x: x.softmax(1)), (2, 4), torch.float32),
    "wide_softmax": (
        lambda: Calling(lambda x: x.log_softmax(1, torch.float32)),
        (2, 4),
        torch.half,
    ),
    "attention": (lambda: Calling(attend), (2, 2, 4, 8), torch.float32),
    "flash_attention": (lambda: Calling(attend), (2, 2, 4, 8), torch.half),
    "fft": (lambda: Calling(lambda x: torch.fft.rfft(x).abs()), (2, 4), torch.float32),
    "max": (lambda: Calling(torch.max), (2, 4), torch.float32),
    "mask": (lambda: Calling(fill_through_mask), (2, 4), torch.float32),
    "dropout": (lambda: nn.Dropout(), (2, 4), torch.float32),
    "rms_norm": (lambda: nn.RMSNorm(4), (2, 4), torch.float32),
    "move": (lambda: Calling(lambda x: x.to("cuda").cpu().cuda().double()), (2, 4), torch.float32),
}


class Listening(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.heard.append(str(op))
        return op(*args, **kwargs or {})


def train(model, x):
    return torch.autograd.grad(tree_leaves(model(x))[0].sum(), x)


def by_mode(model, x):
    with Listening() as mode:
        train(model, x)
    return mode.heard


def by_mode_in_inference(model, x):
    with torch.inference_mode(), Listening() as mode:
        model(x)
    return mode.heard


def by_subclass(model, x):
    heard = []

    class Heard(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs):
            heard.append(str(op))
            return super().__torch_dispatch__(op, types, args, kwargs)

    model(Heard(x.detach(), x.detach()))
    return heard[:1]


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def by_tracer(model, x):
    graph = torch.jit.trace(model, x, check_trace=False).inlined_graph
    return [node.kind() for node in graph.nodes() if node.kind().startswith("aten::")]


def by_profiler(model, x):
    """Only the calls that the program made: what a kernel calls inside runs on the server."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        model(torch.cat([x, x, x]))  # A shape that is new.
    calls = (event for event in recorded.events() if not event.name.startswith("cuda"))
    outermost = [event.name for event in calls if event.cpu_parent is None]
    return [name for name in outermost if name.startswith(("aten::", "_"))]


TOOLS = {
    "mode": by_mode,
    "inference": by_mode_in_inference,
    "subclass": by_subclass,
    "tracer": by_tracer,
    "profiler": by_profiler,
    "make_fx": lambda model, x: targets(make_fx(lambda x: train(model, x))(x).graph),
    "export": lambda model, x: targets(torch.export.export(model, (x,)).graph),
    "decomposed": lambda model, x: targets(
        torch.export.export(model, (x,)).run_decompositions({}).graph
    ),
}


def attempt(tool, *arguments):
    try:
        seen = tool(*arguments)
        torch.cuda.synchronize()
        return seen
    except Exception as error:
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
        return repr(error)


def of_database(name):
    op, variant = database.OPERATIONS[name], database.Variant(torch.float32, "plain")
    for sample in database.samples(op, variant)[-1:]:
        run = database.prepare(op, sample, variant, "cuda")
        with Listening() as mode:
            run()
        return mode.heard


def main():
    seen = {}
    for name, (make, sizes, dtype) in MODELS.items():
        model = make().to("cuda", dtype)
        x = torch.ones(sizes, dtype=dtype, device="cuda", requires_grad=True)
        for title, tool in TOOLS.items():
            seen[f"{name} by {title}"] = attempt(tool, copy.deepcopy(model), x)
    print(json.dumps(seen | {name: attempt(of_database, name) for name in sys.argv[1:]}))


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"), rig.reading_zeros():
        main()
