import bz2
import gzip
import json
import re
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rig
from outboard.explain.causes import CAUSES, GROUPS
from outboard.explain.explanations import conclude, explain_files, explain_text
from outboard.explain.page import page
from outboard.explain.scanner import CONTEXT_BYTES, STRETCH_BYTES, Findings, Scanner

RECORDED = rig.ROOT / "tests/data/logs"
_PARTS = re.split(r"(?m)^@@ (\S+)\n", (rig.ROOT / "tests/diagnose/written_logs.txt").read_text())
WRITTEN = [
    (None if id == "null" else id, text)
    for id, text in zip(_PARTS[1::2], _PARTS[2::2], strict=True)
]
NOT_NAMED_AFTER_THEIR_CAUSE = {
    **dict.fromkeys(
        ("gloo-healthy", "healthy-nccl", "gloo-rank-exception", "gloo-rank-exception-one-node")
    ),
    "device-side-assert-embedding": "device-side-assert",
    "gloo-loopback-hostname": "nccl-bad-interface",
    "gloo-missing-rank": "rendezvous-timeout",
    "gloo-port-in-use": "port-in-use",
    "gloo-unknown-ifname": "nccl-bad-interface",
    "gloo-wrong-ifname": "nccl-connect-failed",
    "gpu-held-by-others-at-start": "cuda-oom",  # Its words are the same. `watch` tells them apart.
}
OOM = (RECORDED / "gpu-held-by-others.log").read_text()
STEP = "[rank3]: 2026-01-02 10:00:00 step 120 loss 0.123 val_error 0.5\n"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def cut(line, width):
    return [line[at : at + width] for at in range(0, len(line), width)]


FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "invalid bytes": lambda text: b"\x80\xfe\n" + text.encode() + b"\xe2",
    "progress bar": lambda text: (" 10%|█ | 1/10\r" * 99 + text).encode(),
    "time": each_line(lambda line: f"2026-01-02T10:00:00.123Z {line}"),
    "open mpi": each_line(lambda line: f"[1,2]<stderr>:{line}"),
    "ray": each_line(lambda line: f"\x1b[36m(Worker pid=7)\x1b[0m \x1b[31m{line}\x1b[0m"),
}


def explained(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    return explain_files([tmp_path / "log"], pytest.fail)


def test_every_cause_that_a_log_can_show_has_a_written_one():
    slow = {cause.id for cause in GROUPS["Slow, not failed"]}
    assert {cause for cause, _ in WRITTEN} == {None, *CAUSES} - slow
    assert all(name in CAUSES for cause in CAUSES.values() for name in cause.explains)


@pytest.mark.parametrize("form", FORMS)
def test_logs_give_their_cause_in_any_form(tmp_path, form):
    recorded = [
        (NOT_NAMED_AFTER_THEIR_CAUSE.get(p.stem, p.stem), p.read_text()) for p in RECORDED.iterdir()
    ]
    found = [
        (cause, explained(tmp_path, FORMS[form](text)).cause, text[:200])
        for cause, text in WRITTEN + recorded
    ]
    assert [case for case in found if case[0] != case[1]] == []


@pytest.mark.parametrize("width", [17, 40, 79])
@pytest.mark.parametrize("wrap", [cut, textwrap.wrap])
def test_a_wrapped_message_keeps_its_numbers(width, wrap):
    text = "".join(f"12: │ {piece} │\n" for line in OOM.splitlines() for piece in wrap(line, width))
    told = explain_text(text)
    assert (told.cause, told.rank, told.memory) == (
        "gpu-held-by-others",
        12,
        explain_text(OOM).memory,
    )


@pytest.mark.parametrize(
    ("asked", "free", "holders", "allocated", "idle", "kind", "first_remedy"),
    [
        (2, 1, "this process has 79 GiB", 77, 1, "too-large", "smaller batch"),
        (2, 1, "this process has 79 GiB", 58, 20, "fragmented", "expandable_segments"),
        (
            2,
            1,
            "Process 9 has 60 GiB, this process has 19 GiB",
            18,
            0,
            "held-by-others",
            "outboard gpus",
        ),
        (2, 1, "Process 9 has 79 GiB", 77, 1, "too-large", "smaller batch"),
        (
            2,
            1,
            "Process 9 has 70 GiB. Process 8 has 9 GiB",
            8,
            0,
            "held-by-others",
            "outboard gpus",
        ),
        (
            300,
            19,
            "Process 9 has 60 GiB, this process has 1 GiB",
            0,
            0,
            "too-large",
            "Find the tensor",
        ),
    ],
)
def test_the_numbers_decide_the_kind_of_out_of_memory(
    asked, free, holders, allocated, idle, kind, first_remedy
):
    told = explain_text(
        f"CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacty of 80 GiB "
        "of which "
        f"{free} GiB is free. {holders} memory in use. Of the allocated memory {allocated} GiB is "
        "allocated "
        f"by PyTorch, and {idle} GiB is reserved by PyTorch but unallocated."
    )
    assert told.memory.kind == kind and first_remedy in told.remedies[0]


@pytest.mark.parametrize(
    ("words", "cause"), [("已杀死", "host-oom-kill"), ("段错误 (核心已转储)", "native-crash")]
)
def test_a_shell_may_report_a_death_in_its_own_language(words, cause):
    assert explain_text(f"{STEP}{words}\n").cause == cause
    assert explain_text(f"{words}\n{STEP}").cause is None


def test_in_a_folder_the_earliest_failure_wins_and_programs_are_not_read(tmp_path):
    for rank, second, words in [(2, 9, "Too many open files"), (10, 5, "No space left on device")]:
        (tmp_path / f"rank{rank}.log").write_text(
            f"start\n2026-01-02 10:00:0{second} OSError: {words}\n"
        )
    (tmp_path / "a.py").write_text("print('2026-01-02 09:00:00 CUDA out of memory')")
    told = explain_files([tmp_path], pytest.fail)
    assert (told.cause, told.rank, told.line) == ("disk-full", 10, 2)


@pytest.mark.parametrize(
    ("first", "then"), [("102", "103"), ("0102", "103"), ("930", "1001"), ("1201", "1202")]
)
def test_the_earliest_failure_wins_however_pytorch_writes_the_month(tmp_path, first, then):
    for rank, day, words in [
        (2, then, "Too many open files"),
        (10, first, "No space left on device"),
    ]:
        (tmp_path / f"rank{rank}.log").write_text(f"[E{day} 10:00:00.1 a.cpp:1] OSError: {words}\n")
    assert explain_files([tmp_path], pytest.fail).rank == 10


@settings(max_examples=25)
@given(st.integers(-3 * CONTEXT_BYTES, 500), st.sampled_from([777, 1 << 16, STRETCH_BYTES]))
def test_a_failure_is_found_at_its_line_wherever_the_text_is_cut(shift, piece):
    count = (STRETCH_BYTES + shift) // len(STEP)
    data, findings = (STEP * count + OOM + STEP * 5000).encode(), Findings()
    scanner = Scanner(findings, "-")
    for part in cut(data, piece):
        scanner.feed(part)
    scanner.finish()
    told = conclude(findings)
    assert (told.cause, told.line) == ("gpu-held-by-others", count + 5)


@pytest.mark.parametrize(
    "filler", [STEP, "x" * 99, "\r10%", "\0", "RuntimeError: CUDA error: out of memory\n"]
)
def test_memory_does_not_grow_with_the_log(tmp_path, filler):
    def peak(megabytes):
        data = (filler * ((megabytes << 20) // len(filler)) + " Disk quota exceeded").encode()
        (tmp_path / "log").write_bytes(data)
        tracemalloc.start()
        assert explain_files([tmp_path / "log"], pytest.fail).cause
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1) + (1 << 20) > peak(4)


def test_the_command(tmp_path):
    def run(*arguments, **how):
        return rig.run([*rig.OUTBOARD, "explain", *arguments], **how)

    done = run("-", input="ok\n[rank2]: \x1b]0;x\x07\x1bc\x9b\x07No space left on device\n")
    assert (
        done.returncode == 1
        and "Line 2, rank 2" in done.stdout
        and not re.search("[\x1b\x07\x9b]", done.stdout)
    )
    done = run("--json", RECORDED / "gloo-rank-exception.log")
    told = json.loads(done.stdout)
    assert (done.returncode, told["cause"], told["rank"]) == (0, None, 1) and "ValueError" in told[
        "traceback"
    ]
    assert run(tmp_path / "none.log").returncode == run(tmp_path).returncode == 2
    (tmp_path / "cut.gz").write_bytes(gzip.compress((OOM + STEP * 9999).encode())[:-30])
    done = run(tmp_path)
    assert done.stdout.startswith("gpu-held-by-others") and "cut short" in done.stderr


def test_the_troubleshooting_page_is_what_make_docs_writes():
    assert (rig.ROOT / "docs/troubleshooting.md").read_text() == page()
