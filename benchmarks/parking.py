"""Time parking a session and restoring it, beside writing and reading one plain file."""

import argparse
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from tables import Targets, print_row, spread

PIECE_BYTES = 16 << 20
TENSORS = 256


def _timed(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def _forget(path: Path) -> None:
    """Reading must come from the disk, as it does a day later."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _plain_file(path: Path, size_bytes: int) -> tuple[float, float, float]:
    """Write it, read it through one small buffer as `dd` does, and read it into new memory."""
    piece = bytearray(os.urandom(PIECE_BYTES))

    def write() -> None:
        with path.open("wb", 0) as file:
            for _ in range(size_bytes // PIECE_BYTES):
                file.write(piece)
            os.fsync(file.fileno())

    def read() -> None:
        with path.open("rb", 0) as file:
            while file.readinto(piece):
                pass

    def load() -> None:
        with path.open("rb", 0) as file:
            loaded.extend(iter(lambda: file.read(size_bytes // TENSORS), b""))

    seconds, loaded = [_timed(write)], []
    for job in (read, load):
        _forget(path)
        seconds.append(_timed(job))
    path.unlink()
    return seconds[0], seconds[1], seconds[2]


@contextlib.contextmanager
def _watching_memory(server: psutil.Process) -> Iterator[list[int]]:
    seen, is_over = [0], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            with contextlib.suppress(psutil.Error):
                seen.extend(session.memory_info().rss for session in server.children())

    threading.Thread(target=watch).start()
    try:
        yield seen
    finally:
        is_over.set()


def _park_and_restore(server: psutil.Process, folder: Path) -> tuple[float, float, int]:
    """Also return the most memory that the session had beyond what it had before."""
    (session,) = server.children()
    before = session.memory_info().rss

    def park() -> None:
        session.terminate()
        while session.is_running():
            time.sleep(0.005)

    with _watching_memory(server) as seen:
        parking = _timed(park)
        _forget(next(folder.rglob("*.session")))
        restoring = _timed(torch.rgpu.synchronize)
    return parking, restoring, max(max(seen) - before, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--gib", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    options, targets = parser.parse_args(), Targets()
    size_bytes = options.gib << 30
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        os.environ.update(RGPU_TOKEN=secrets.token_hex(16), XDG_DATA_HOME=folder)
        serve = [sys.executable, "-m", "outboard", "serve", "--device", options.device, "--port=0"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with psutil.Popen(serve, text=True, **pipes) as server:
            try:
                os.environ["RGPU_OPSERVER"] = server.stdout.readline().split()[1]
                import rgpu

                held = [
                    torch.rand(size_bytes // TENSORS // 4, device="rgpu") for _ in range(TENSORS)
                ]
                sums, rounds = torch.stack([x.sum() for x in held]).cpu(), []
                for _ in range(options.rounds):
                    plain = _plain_file(Path(folder, "plain"), size_bytes)
                    rounds.append((*plain, *_park_and_restore(server, Path(folder))))
                if not torch.equal(torch.stack([x.sum() for x in held]).cpu(), sums):
                    targets.problems.append("The restored tensors differ.")
                rgpu.reset()
            finally:
                server.terminate()
    writing, reading, loading, parking, restoring, extra_bytes = zip(*rounds, strict=True)
    both = [w + r for w, r, *_ in rounds], [p + r for *_, p, r, _ in rounds]
    print_row(f"{options.gib} GiB", "Plain file, s", "Session, s", "Speed", "Target", is_head=True)
    for title, plain, ours, has_target in (
        ("Parking, beside writing", writing, parking, True),
        ("Restoring, beside reading into new memory", loading, restoring, True),
        ("Restoring, beside reading into one small buffer", reading, restoring, False),
        ("Both, beside writing and the latter", *both, True),
    ):
        speeds = [a / b for a, b in zip(plain, ours, strict=True)]
        is_met = statistics.median(speeds) >= 0.7
        verdict = targets.judge(title, "≥ 0.7", is_met) if has_target else ""
        print_row(title, spread(plain), spread(ours), spread(speeds), verdict)
    verdict = targets.judge("Extra memory", "< 512", max(extra_bytes) < 512e6)
    print_row("Extra memory, MB", "", spread(extra_bytes, 1e-6), "", verdict)
    return targets.finish()


if __name__ == "__main__":
    sys.exit(main())
