"""What is known of this machine's GPUs. An unknown reading is None. These are public as JSON."""

import msgspec

from outboard.units import size_text


class Holder(msgspec.Struct, frozen=True):
    pid: int
    used_bytes: int | None
    kind: str  # "compute" or "graphics"
    # These are unknown for a process that has ended, or is in another container.
    user: str | None = None
    command: str | None = None
    started: float | None = None
    is_mine: bool = False
    utilization: int | None = None  # Percent of the GPU, where the driver tells it for a process.

    def __str__(self) -> str:
        who = f"{self.user}: {self.command}" if self.user else "not visible from here"
        return f"process {self.pid} ({who}), {size_text(self.used_bytes)}"


class Instance(msgspec.Struct, frozen=True):
    """A part of a GPU in MIG mode."""

    uuid: str
    profile: str  # Such as 1g.10gb.
    share: float  # Of the GPU's compute slices.
    pids: tuple[int, ...] = ()


class Gpu(msgspec.Struct, frozen=True):
    index: int  # NVML's, as `nvidia-smi` shows it. CUDA's order can differ.
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    reserved_bytes: int | None = None  # The part of the used memory that is the driver's own.
    utilization: int | None = None  # Percent.
    capability: int | None = None  # 10 × major + minor.
    mode: str = "default"  # Or "exclusive", or "prohibited".
    is_mig: bool = False
    ecc_errors: int | None = None  # Uncorrected, since boot.
    holders: tuple[Holder, ...] = ()
    cause: str | None = None  # Why it does not work, as an id and in words.
    problem: str | None = None
    instances: tuple[Instance, ...] = ()
    temperature_celsius: int | None = None
    power_watts: float | None = None

    @property
    def works(self) -> bool:
        return self.cause is None

    def __str__(self) -> str:
        busy = "n/a" if self.utilization is None else f"{self.utilization}%"
        memory = f"{size_text(self.free_bytes)} free of {size_text(self.total_bytes)}"
        health = "works" if self.works else f"{self.problem} ({self.cause})"
        line = f"GPU {self.index}  {self.name or 'n/a'}  {memory}  {busy} busy  {health}"
        return "\n".join([line, *(f"    {holder}" for holder in self.holders)])

    def with_problem(self, cause: str, problem: str) -> "Gpu":
        return msgspec.structs.replace(self, cause=cause, problem=problem)


class Machine(msgspec.Struct, frozen=True):
    driver: str | None = None
    cuda: str | None = None  # The newest that the driver knows.
    gpus: tuple[Gpu, ...] = ()
    cause: str | None = None  # Why no GPU can even be listed.
    problem: str | None = None
