"""Errors that show no sign, and are told by the topics of their messages."""

import textwrap

import pytest

from outboard.explain.causes import CAUSES
from outboard.explain.explanations import conclude, explain_text
from outboard.explain.kinds import KINDS
from outboard.explain.scanner import CONTEXT_BYTES, STRETCH_BYTES, Findings, Scanner

STEP = "step 120 loss 0.123\n"
PACKAGE = "/env/site-packages/painter/ops.py"
ERRORS = [
    ("shm-too-small", "ValueError: The store's 9 GB exceeds the size of /dev/shm"),
    ("cuda-oom", "RuntimeError: Could not allocate the KV cache for 9 requests"),
    ("cuda-oom", "ValueError: These weights do not fit in the VRAM of this card"),
    ("host-oom-kill", "ArrowMemoryError: realloc of size 4096 failed"),
    ("host-oom-kill", "ValueError: A swap of 9 GiB is too large for the total CPU memory"),
    ("driver-too-old", "RuntimeError: This renderer needs an NVIDIA driver of 570 or newer"),
    ("cuda-toolkit-mismatch", "RuntimeError: CUDA 12.8 or higher is required for sm_120"),
    ("cuda-toolkit-mismatch", "OSError: The program nvcc could not be located"),
    ("unsupported-gpu-arch", "RuntimeError: painter runs only on sm90 or higher"),
    ("unsupported-gpu-arch", "ValueError: fp8 is not supported on this GPU"),
    ("mixed-devices", "RuntimeError: blend expects its tensors to have the same device"),
    (
        "mixed-devices",
        "RuntimeError: blend: expected 'out' to be CUDA tensor, but it is of the CPU",
    ),
    ("invalid-device-ordinal", "AssertionError: The local rank 3 is out of bounds"),
    ("invalid-device-ordinal", "ValueError: 4 shards are more than the 2 available GPUs"),
    ("no-visible-gpu", "ValueError: There is no usable NVIDIA GPU on this host"),
    ("world-size-mismatch", "ValueError: A mesh of 2 by 3 does not match the world size"),
    ("no-nvidia-driver", "OSError: Could not find module 'nvcuda.dll'"),
    ("cuda-library-conflict", "ImportError: libnvinfer.so.9: no such file"),
    ("kernel-build-failed", "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'"),
    ("kernel-build-failed", "RuntimeError: Unable to compile the blur kernel"),
    ("package-mismatch", "ImportError: Please install peft>=0.9 to use adapters"),
    ("package-mismatch", "ImportError: cannot import name 'Shard' from 'torch.distributed'"),
    ("package-mismatch", "AttributeError: module 'torch' has no attribute 'float4'"),
    ("nan-loss", "AssertionError: Found NaN in the box loss"),
    ("cuda-init-failed", "RuntimeError: The decoder could not initialise CUDA"),
    ("dist-env-missing", "ValueError: This trainer must be launched with torchrun"),
    ("cuda-library-error", "RuntimeError: The CUTLASS grouped product failed to run"),
    ("native-crash", "ResponseError: the runner process has terminated: exit status 2"),
]
FORMS = {
    "plain": lambda line: [line],
    "wrapped": lambda line: textwrap.wrap(line, 30),
    "rank": lambda line: [f"[rank1]: {line}"],
    "vllm": lambda line: [f"(Worker TP1 pid=7) ERROR 01-02 10:00:00 [core.py:9] {line}"],
    "journal": lambda line: [f"Jan  2 10:00:00 node1 serve[77]: \x1b[31m{line}\x1b[0m\r"],
}


def raised(error, file=PACKAGE, form="plain"):
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 4, in run', "    go()"]
    shown = [FORMS["plain" if form == "wrapped" else form](line)[0] for line in lines]
    return "".join(f"{line}\n" for line in (*shown, *FORMS[form](error)))


def test_every_kind_has_a_cause_and_an_example():
    assert {kind.cause for kind in KINDS} == {cause for cause, _ in ERRORS} <= set(CAUSES)


@pytest.mark.parametrize("form", FORMS)
def test_an_error_is_told_by_its_kind_in_any_form(form):
    found = [(explain_text(STEP + raised(error, form=form)), error) for _, error in ERRORS]
    assert [(told.cause, error) for told, error in found] == ERRORS
    assert {told.line for told, _ in found} == {5}


def test_an_error_that_the_job_got_over_is_of_no_kind():
    assert {explain_text(raised(error) + STEP).cause for _, error in ERRORS} == {None}


def test_a_warning_is_of_no_kind():
    assert {explain_text(f"WARNING: {error}\n").cause for _, error in ERRORS} == {None}


@pytest.mark.parametrize(
    "error",
    [
        "ImportError: cannot import name 'AutoModle' from 'transformers'",
        "AttributeError: module 'torch' has no attribute 'tenser'",
        "KeyError: 'no_gpu'",
        "TypeError: run() got an unexpected keyword argument 'gpu_arch_required'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'logs/cudnn.txt'",
        "RuntimeError: Expected a CUDA tensor of dtype long, but got float",
        "ValueError: The prism1 dataset requires a split",
        "ValueError: Found 0 images in /data/gpu1/cats",
        "IndexError: index 9 is out of bounds for axis 0 with size 3",
    ],
)
def test_a_mistake_in_the_program_is_of_no_kind(error):
    told = explain_text(raised(error, "train.py"))
    assert (told.cause, told.text) == (None, error)


def test_an_ordinary_bug_is_not_named_after_the_errors_that_follow_it():
    log = raised("KeyError: 'lr'", "train.py") + "fatal: cudnn could not be loaded\n"
    assert explain_text(log).cause is None


def test_a_kind_beats_the_abort_after_it_and_yields_to_a_sign():
    error = "  what():  painter runs only on sm90 or higher\n"
    assert explain_text(error + "Aborted (core dumped)\n").cause == "unsupported-gpu-arch"
    assert explain_text(error + "OSError: Disk quota exceeded\n").cause == "disk-full"


@pytest.mark.parametrize("shift", [-5 * CONTEXT_BYTES, -2 * CONTEXT_BYTES, 0])
def test_a_kind_is_found_at_its_line_wherever_the_text_is_cut(shift):
    count = (STRETCH_BYTES + shift) // len(STEP)
    data = (STEP * count + raised(ERRORS[0][1]) + "closing\n" * CONTEXT_BYTES).encode()
    findings = Findings()
    scanner = Scanner(findings, "-")
    for at in range(0, len(data), 4096):
        scanner.feed(data[at : at + 4096])
    scanner.finish()
    told = conclude(findings)
    assert (told.cause, told.line) == (ERRORS[0][0], count + 4)
