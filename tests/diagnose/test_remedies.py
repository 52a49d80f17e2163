"""What `explain` says beside a cause: remedies that fit the log, and what it did not recognise."""

import re

import pytest

from outboard.explain.advice import ADVICE
from outboard.explain.causes import CAUSES
from outboard.explain.explanations import conclude, explain_text
from outboard.explain.scanner import STRETCH_BYTES, Findings, Scanner
from outboard.remote.builds import BUILDS

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T10:00:00 DUE TO TIME LIMIT ***\n"
)
STALL = "outboard: The job has printed nothing for 121 s, and GPU 3 is idle.\n"
STEP = "step 120 loss 0.123\n"


def raised(error, *files):
    frames = "".join(f'  File "{file}", line 4, in run\n    go()\n' for file in ("a.py", *files))
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def streamed(text):
    findings, data = Findings(), text.encode()
    scanner = Scanner(findings, "-")
    for at in range(0, len(data), 1 << 16):
        scanner.feed(data[at : at + (1 << 16)])
    scanner.finish()
    return conclude(findings)


def lacking(capability):
    return (
        f"UserWarning: A GPU with CUDA capability sm_{capability} is not compatible with the "
        "current PyTorch installation.\n"
        + raised("RuntimeError: CUDA error: no kernel image is available for execution")
    )


@pytest.mark.parametrize(
    ("log", "first"),
    [
        ("ValueError: No available memory for the cache blocks.", "Raise `gpu_memory_utilization`"),
        (
            "ValueError: 9 GiB KV cache is needed, which is larger than the available KV cache "
            "memory (4 GiB). The estimated maximum model length is 17000. Try increasing "
            "`gpu_memory_utilization`",
            "--max-model-len 17000",
        ),
        (raised(OOM, "vllm/v1/worker/runner.py"), "Lower `gpu_memory_utilization`"),
        (raised(OOM, "vllm/model_executor/model_loader/base.py"), "tensor_parallel_size"),
        (raised(OOM, "sglang/srt/runner.py"), "--mem-fraction-static"),
        ("ggml_backend_cuda: cudaMalloc failed: out of memory", "-ngl"),
        ("Error: llama runner process has terminated: cudaMalloc failed: out of memory", "num_ctx"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ("ResourceExhaustedError: OOM when allocating tensor with shape[8]", "batch_size"),
        (raised(OOM, "deepspeed/runtime/engine.py"), "train_micro_batch_size_per_gpu"),
        (raised(OOM, "transformers/generation/utils.py"), "Generate less"),
    ],
)
def test_a_program_that_is_out_of_memory_gets_its_own_setting(log, first):
    told = explain_text(log)
    assert told.cause == "cuda-oom" and first in told.remedies[0]
    assert "FSDP" not in " ".join(told.remedies)


def test_training_beside_a_server_gets_the_remedies_for_training():
    log = "gpu_memory_utilization: 0.5\n" + raised(OOM, "trainer.py")
    assert explain_text(log).remedies == CAUSES["cuda-oom"].remedies


@pytest.mark.parametrize("capability", [52, 61, 70, 75, 86, 90, 100, 120])
def test_a_gpu_that_the_build_lacks_gets_a_build_that_has_it(capability):
    first = explain_text(lacking(capability)).remedies[0]
    tags = re.findall(r"cu1\d\d", first)
    having = {b.tag for b in BUILDS if b.machine == "x86_64" and capability in b.capabilities}
    assert f"sm_{capability}" in first and tags and set(tags) <= having


def test_a_gpu_that_no_build_has_is_told_so():
    assert not any(35 in build.capabilities for build in BUILDS)
    assert "no current build" in explain_text(lacking(35)).remedies[0]


@pytest.mark.parametrize(
    ("log", "first"),
    [
        ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "sdpa"),
        ("ValueError: Bfloat16 is only supported on GPUs with compute capability 8.0", "float16"),
        ("OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 77.", "77"),
        ("ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c104warnEv", "flash-attn"),
        ("/usr/bin/ld: cannot find -lcuda", "LIBRARY_PATH"),
        ("error: unsupported GNU version! gcc versions later than 12 are not supported", "GCC 12"),
        ("XlaRuntimeError: INTERNAL: RET_CHECK failure (a.cc:1) dnn != nullptr", "jax[cuda12]"),
        ("NCCL INFO Using hsn0\nRuntimeError: unhandled system error", "FI_CXI_OPTIMIZED_MRS"),
        ("Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4\n" + LIMIT, "--ntasks-per-node"),
        ("Xid 154, GPU recovery action changed from 0x0 to 0x2 (Node Reboot Required)", "rebooted"),
    ],
)
def test_the_first_remedy_fits_the_case(log, first):
    assert first in explain_text(log).remedies[0]


def test_advice_is_for_a_cause_and_has_the_number_that_it_names():
    assert {advice.cause for advice in ADVICE} <= CAUSES.keys()
    numbered = [advice for advice in ADVICE if "{number}" in "".join(advice.remedies)]
    assert numbered and all(re.search(r"[#\d]", advice.amid) for advice in numbered)


def test_a_hang_is_quoted_with_the_rank_that_the_others_wait_for():
    places = "Rank 3 on n2 is at train.py:40.\nRanks 0-2 wait for it in all_reduce.\n"
    told = explain_text(STEP + STALL + places + '  File "train.py", line 40 in step\n' + LIMIT)
    assert (told.cause, told.line, told.text) == ("job-hung", 2, (STALL + places).strip())


@pytest.mark.parametrize("sign", [STALL, "step 7 loss nan\n", "Error: no run id\n"])
def test_what_a_job_got_over_long_before_is_not_shown(sign):
    assert streamed(sign).line == 1
    assert streamed(sign + "-\n" * STRETCH_BYTES + STEP).line is None


def test_a_loss_that_stays_nan_is_quoted_where_it_began():
    told = streamed(("loss nan\n" + STEP) * 9 + "step 7 loss nan\n" * (STRETCH_BYTES // 4))
    assert (told.cause, told.line) == ("nan-loss", 19)


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (raised("RuntimeError: CUDA error: invalid pitch argument"), 4),
        (raised("RuntimeError: the kernel gave up", "site-packages/fast/ops.py"), 6),
        (raised("KeyError: 'arch'", "site-packages/fast/ops.py"), 6),
        (raised("ModuleNotFoundError: No module named 'fast'"), 4),
        ("loading\nError: the runner has ended\nError: so has the server\n", 2),
    ],
)
def test_an_unrecognised_error_is_shown_and_nothing_is_cleared_of_it(log, line):
    told = explain_text(log)
    assert (told.cause, told.line, told.text) == (None, line, log.splitlines()[line - 1])
    assert "not recognised" in told.summary and "program itself" not in told.summary
