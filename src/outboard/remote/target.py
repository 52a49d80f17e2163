"""Which host to reach, how, and what to run there."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from outboard.errors import BadSetting

MAX_HOST_CHARS = 300
MAX_VALUE_CHARS = 4096
NO_PORT = -1  # As a remote port: the server has a private socket instead.
Say: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Target:
    host: str  # As ssh takes it: a name, an alias, user@host or ssh://user@host:port.
    ssh_port: int | None = None
    identity: str | None = None
    ssh_options: tuple[str, ...] = ()
    timeout_seconds: float | None = None
    # None for one of these means what the host's last deployment had.
    device: str | None = None
    remote_port: int | None = None
    remote_python: str | None = None
    index_url: str | None = None
    cache_gb: float | None = None
    ssh_config: str | None = None
    imports: tuple[str, ...] = ()  # Modules with custom operations, for the server.
    keep: str | None = None  # Seconds to keep a parked session. Empty leaves it to the host.
    # For a host that uses leases. With no GPUs, as for deploying, none is taken.
    gpus: int = 0
    wait: bool = False
    is_for_shim: bool = False
    gpu_memory: str = ""  # These two are as `outboard lease` takes them.
    mig: str = ""

    def __post_init__(self) -> None:
        host = self.host
        if len(host) > MAX_HOST_CHARS or not re.fullmatch(r"[\w\[:][\w.@:%+=/\\\[\]-]*", host):
            raise BadSetting(
                f"{host[:80]!r} is not a host.", "Give it as you would to ssh: me@gpubox."
            )
        if found := re.fullmatch(r"([^:]+):(\d+)", host):
            raise BadSetting(
                f"ssh takes no port in {host}.", f"Use {found[1]} with --ssh-port {found[2]}."
            )
        paths = (self.remote_python, self.index_url, self.identity, self.ssh_config)
        for value in (*paths, *self.ssh_options, *self.imports):
            if value and (len(value) > MAX_VALUE_CHARS or not value.isprintable()):
                raise BadSetting(
                    f"{value[:80]!r} is too long, or has control codes.", "Correct it."
                )
        if self.timeout_seconds is not None and not 0 < self.timeout_seconds <= 1e6:
            raise BadSetting(f"The timeout is {self.timeout_seconds}.", "Give seconds, above 0.")

    @property
    def asks_for_lease(self) -> bool:
        """Whether it takes one even on a host that has never used them."""
        return bool(self.wait or self.gpu_memory or self.mig)

    def lease_words(self, label: str) -> list[str]:
        return [str(self.gpus), str(int(self.wait)), label, self.gpu_memory, self.mig]

    def timeout_or(self, default_seconds: float) -> float:
        return self.timeout_seconds or default_seconds
