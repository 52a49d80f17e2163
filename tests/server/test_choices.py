"""What the server asks PyTorch, and the settings that it follows."""

import itertools

import pytest
import torch

import rig
from outboard.server.commands import kernel_choice
from outboard.wire import messages
from outboard.wire.plans import Layout

IMAGES, VECTOR = Layout(6, (2, 3, 4, 4), (48, 16, 4, 1)), Layout(6, (3,), (1,))


@pytest.mark.parametrize("affine", [VECTOR, None])
@pytest.mark.parametrize("statistics", [VECTOR, None])
def test_a_cpu_never_chooses_cudnn_whichever_arguments_are_absent(affine, statistics):
    question = messages.ChooseBatchNorm(
        (IMAGES, affine, affine, statistics, statistics), True, 1e-5
    )
    assert kernel_choice.choose_batch_norm(question, torch.device("cpu")) is False


@pytest.mark.parametrize(
    ("backends", "dropout_p", "choice"), [((1, 0), 0, 1), ((0,), 0, 0), ((1, 0), 0.5, 0)]
)
def test_attention_is_chosen_among_the_clients_backends(backends, dropout_p, choice):
    tensors = (IMAGES, IMAGES, IMAGES, None)
    question = messages.ChooseAttention(
        tensors, (0,) * 4, (True,) * 4, dropout_p, False, False, backends
    )
    assert kernel_choice.choose_attention(question, torch.device("cpu")) == choice


def test_every_switch_reaches_the_server():
    read_switches = "operator.attrgetter(*BACKEND_SWITCHES)(torch.backends)"
    imports = "import operator, torch, zlib; from outboard.wire.messages import BACKEND_SWITCHES"
    spy = (
        f"{imports}; library = torch.library.Library('aten', 'IMPL'); library.impl('_masked_scale',"
        f"lambda x, *_: x.clone().fill_(zlib.crc32(repr({read_switches}).encode())), 'CPU')"
    )
    source = f"""
        {imports}; import rgpu
        x, seen = torch.zeros(1, dtype=torch.int64, device="rgpu"), set()
        for path in BACKEND_SWITCHES:
            owner, _, name = path.rpartition(".")
            owner = operator.attrgetter(owner)(torch.backends)
            old = getattr(owner, name)
            setattr(owner, name, {{True: False, False: True, "tf32": "ieee"}}.get(old, "tf32"))
            ours = zlib.crc32(repr({read_switches}).encode())
            assert torch._masked_scale(x, x, 1.0).item() == ours, path
            seen.add(ours)
        print(len(seen))
    """
    with rig.serving(command=rig.command_of(spy)) as server:
        done = rig.python(source, RGPU_OPSERVER=server.address)
    assert rig.output_of(done) == str(len(messages.BACKEND_SWITCHES))


PRECISIONS = (
    "(torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision(), "
    "torch.backends.cudnn.allow_tf32)"
)
ALL_PRECISIONS = list(
    itertools.product((False, True), ("highest", "high", "medium"), (False, True))
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (
            None,
            ["False highest True", "True high True", "True medium False", "False highest False"],
        ),
        ("1", ["True high True", "True high True", "True medium False", "False highest False"]),
        ("0", ["False highest False"] * 4),
    ],
)
def test_inductor_can_read_the_precision_that_the_client_or_rgpu_tf32_chose(variable, expected):
    spy = (
        "import torch; library = torch.library.Library('aten', 'IMPL'); library.impl("
        f"'_masked_scale', lambda x, *_: x * 0 + {ALL_PRECISIONS}.index({PRECISIONS}), 'CPU')"
    )
    source = f"""
        import torch, rgpu
        x = torch.zeros(1, dtype=torch.int64, device="rgpu")
        def show():
            print(*{ALL_PRECISIONS}[torch._masked_scale(x, x, 1.0).item()])
        show()
        torch.backends.cuda.matmul.allow_tf32 = True
        show()
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = False
        show()
        torch.set_float32_matmul_precision("highest")
        show()
    """
    with rig.serving(command=rig.command_of(spy), RGPU_TF32=variable) as server:
        done = rig.python(source, RGPU_OPSERVER=server.address)
    assert rig.output_of(done).splitlines() == expected
