"""`rgpu.connect`: attach a program that is already running to a host."""

import os
from collections.abc import Sequence

from outboard import settings
from outboard.device import session
from outboard.device.core import notify
from outboard.device.session import opening
from outboard.errors import BadSetting, printable
from outboard.remote.target import Target
from outboard.remote.tunnel import Tunnel

# The tunnel stays open until the process exits, so it outlives the session.
_attached: tuple[Target, Tunnel] | None = None


def connect(
    host: str,
    *,
    ssh_port: int | None = None,
    identity: str | os.PathLike[str] | None = None,
    ssh_options: Sequence[str] = (),
    remote_port: int | None = None,
    remote_python: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    gpus: int = 1,
    wait: bool = False,
    ssh_config: str | os.PathLike[str] | None = None,
) -> None:
    """Make the rgpu device this SSH host's GPU, and deploy there if that is needed.

    The options are those of `outboard run --host`. Calling it again with the same is harmless.
    """
    global _attached
    if settings.OWN_SERVER.read():  # Under --on-host, the program is there already.
        return
    options = (ssh_options,) if isinstance(ssh_options, str) else tuple(ssh_options)
    key = None if identity is None else os.fspath(identity)
    target = Target(
        host.strip(),
        ssh_port,
        key,
        options,
        timeout,
        device,
        remote_port,
        remote_python,
        ssh_config=None if ssh_config is None else os.path.abspath(ssh_config),
        gpus=gpus,
        wait=wait,
    )
    opened = session.if_open()
    if opened and not opened.server.link.has_ended():
        if _attached and _attached[0] == target:
            return
        address = opened.server.reconnector.address
        raise BadSetting(
            f"This program already has a session, with the server at {address}.",
            "Move what you need to the CPU, call rgpu.reset(), and connect again.",
        )
    tunnel = Tunnel(target, lambda line: notify(printable(line)))
    tunnel.keep_open()
    opening.reset()
    if _attached:
        _attached[1].close()
    _attached = target, tunnel
    os.environ.update(tunnel.variables)
    notify(printable(f"Using {host}: {session.current().device.gpus[0].name}."))
