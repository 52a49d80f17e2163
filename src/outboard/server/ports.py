"""Open a server's port or socket. This needs no torch."""

import errno
import os
import socket

from outboard.errors import CannotServe
from outboard.wire.address import Address, HostPort, SocketPath


def address_of(server: socket.socket) -> Address:
    name = server.getsockname()
    return SocketPath(name) if server.family == socket.AF_UNIX else HostPort(*name[:2])


def bind(address: Address) -> socket.socket:
    try:
        if isinstance(address, SocketPath):
            return socket.create_server(
                address.path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN
            )
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, _, _, _, target = min(found, key=lambda info: info[0] != socket.AF_INET)
        return socket.create_server(target, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            cause = f"Something is already listening at {address}."
            raise CannotServe(cause, "Stop it, or choose another --port.") from error
        reason = os.strerror(code) if code and code > 0 else error
        next_step = "Give --bind an address of this machine, and --port one above 1023."
        raise CannotServe(f"Cannot listen at {address}: {reason}.", next_step) from error
