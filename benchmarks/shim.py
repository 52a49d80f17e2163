"""Run one binary natively, through the shim and through the last release's, by turns.

With no GPU, both sides use the tests' stand-in driver, and the times show only the shim's overhead.
"""

import statistics
import sys
import tarfile
import tempfile
from pathlib import Path

import bare_socket
from tables import Targets, print_row, spread

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import cuda_kit
import rig

ROUNDS, BYTES, COPY_TARGET, LAUNCH_TARGET = 11, 256 << 20, 0.5, 0.6
RELEASE = "0109963"
CASES = {
    "empty": "10,000 empty kernels, then a synchronize",
    "arguments": "10,000 kernels with changing arguments",
    "upload": "256 MB up",
    "download": "256 MB down",
}
LAUNCHES = ("empty", "arguments")
ON_A_GPU = {
    "short": ("10,000 kernels of 10 µs", 1.3),
    "products": ("20 products of 4096 × 4096", 1.05),
}


def last_release(folder: Path) -> Path | None:
    """Return the folder of its source, if the project's history is here."""
    archive = folder / "release.tar"
    if rig.run(["git", "-C", rig.ROOT, "archive", "-o", archive, RELEASE, "src"]).returncode:
        return None
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    return folder / "src"


def seconds(command: list[object], **variables: object) -> list[float]:
    return list(map(float, rig.output_of(rig.run(command, **variables)).split()))


def main() -> int:
    targets, has_gpu = Targets(), rig.has_gpu()
    titles = CASES | ({name: title for name, (title, _) in ON_A_GPU.items()} if has_gpu else {})
    with tempfile.TemporaryDirectory() as name:
        folder = cuda_kit.build_stand_ins(Path(name))
        ptx = cuda_kit.nvcc(folder / "k.ptx", cuda_kit.SOURCES / "programs/kernels.cu", "-ptx")
        source, libraries = (
            Path(__file__).with_suffix(".c"),
            ("-l:libcuda.so.1", "-l:libcublas.so.13"),
        )
        cuda_kit.compile_with(
            "cc",
            "-O2",
            f"-I{cuda_kit.KIT}/include",
            f"-L{folder}",
            "-o",
            folder / "run",
            source,
            *libraries,
        )
        command = [folder / "run", ptx.read_text(), *titles]
        driver, old = None if has_gpu else folder, last_release(folder)
        with (
            cuda_kit.serving(driver) as server,
            cuda_kit.serving(driver, PYTHONPATH=old) as earlier,
        ):
            rounds = [
                (
                    seconds(command, LD_LIBRARY_PATH=driver or cuda_kit.KIT / "lib"),
                    seconds(cuda_kit.under_shim(server, *command)),
                    bare_socket.transfer(BYTES),
                    old
                    and seconds(
                        cuda_kit.under_shim(earlier, *command[:2], *LAUNCHES), PYTHONPATH=old
                    ),
                )
                for _ in range(ROUNDS)
            ]
    print_row("Case", "Native, ms", "Shim, ms", "Ratio", "Target", is_head=True)
    for at, (case, title) in enumerate(titles.items()):
        native, ours = ([each[side][at] for each in rounds] for side in (0, 1))
        ratio, verdict, unit = (
            [o / n for n, o in zip(native, ours, strict=True)],
            "",
            "of native's time",
        )
        if case in ON_A_GPU:
            verdict = targets.judge(
                case, f"≤ {ON_A_GPU[case][1]}", statistics.median(ratio) <= ON_A_GPU[case][1]
            )
        elif case in rounds[0][2]:
            ratio, unit = (
                [each[2][case] / o for each, o in zip(rounds, ours, strict=True)],
                "of a bare socket's speed",
            )
            verdict = targets.judge(
                case, f"≥ {COPY_TARGET}", statistics.median(ratio) >= COPY_TARGET
            )
        print_row(title, spread(native, 1e3), spread(ours, 1e3), f"{spread(ratio)} {unit}", verdict)
    if old:
        print_row("Case", "Last release, ms", "Ratio", "Target", is_head=True)
        for at, case in enumerate(LAUNCHES):
            ratio = [each[1][at] / each[3][at] for each in rounds]
            is_met = statistics.median(ratio) <= LAUNCH_TARGET
            verdict = targets.judge(case, f"≤ {LAUNCH_TARGET}", is_met)
            print_row(
                titles[case], spread([each[3][at] for each in rounds], 1e3), spread(ratio), verdict
            )
    return targets.finish()


if __name__ == "__main__":
    sys.exit(main())
