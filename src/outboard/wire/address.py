"""A server's address, read as people type it."""

import ipaddress
import re
from dataclasses import dataclass
from typing import TypeAlias

from outboard.errors import BadSetting
from outboard.settings import DEFAULT_PORT

MAX_ADDRESS_CHARS = 300
MAX_SOCKET_BYTES = 103  # The least that systems allow.
_FORM = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]+))(?::(?P<port>.*))?", re.DOTALL)
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")


@dataclass(frozen=True)
class HostPort:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class SocketPath:
    path: str

    def __str__(self) -> str:
        return f"unix:{self.path}"


Address: TypeAlias = HostPort | SocketPath


def parse_address(text: str, source: str, default_port: int = DEFAULT_PORT) -> Address:
    """Read `HOST`, `HOST:PORT`, `[IPV6]:PORT` or `unix:/PATH`. `source` is where it was written."""
    try:
        return _parse(text.strip(), default_port)
    except ValueError as error:
        raise BadSetting(
            f"{source} is {text[:MAX_ADDRESS_CHARS]!r}, which is not an address: {error}.",
            f"Write it as HOST:PORT, such as 127.0.0.1:{default_port}.",
        ) from None


def _parse(text: str, default_port: int) -> Address:
    if len(text) > MAX_ADDRESS_CHARS:
        raise ValueError(f"it is over {MAX_ADDRESS_CHARS} characters")
    if found := re.fullmatch(r"(?i)unix:(?://)?(/[^\0]+)", text):
        if len(found[1].encode()) > MAX_SOCKET_BYTES:
            raise ValueError(f"a socket's path has at most {MAX_SOCKET_BYTES} bytes")
        return SocketPath(found[1])
    scheme, marker, rest = text.partition("://")
    if marker:
        if scheme.lower() != "tcp":
            raise ValueError("the only schemes are tcp:// and unix:")
        text = rest.removesuffix("/")
    if _ip_version(text):
        return HostPort(text, default_port)
    found = _FORM.fullmatch(text)
    if not found:
        raise ValueError("it does not start with a host")
    host, port = found["ipv6"] or found["name"], found["port"]
    if found["ipv6"]:
        if _ip_version(host) != 6:
            raise ValueError("brackets must hold an IPv6 address")
    elif re.fullmatch(r"[\d.]+", host):
        # Resolvers would read "9720" or "10.1" as some other machine's address.
        if not _ip_version(host):
            raise ValueError("a numeric host needs four numbers from 0 to 255")
    elif not _HOST_NAME.fullmatch(host):
        raise ValueError("the host is not a host name")
    if port is None:
        return HostPort(host, default_port)
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("the port must be a number from 1 to 65535")
    return HostPort(host, int(port))


def _ip_version(text: str) -> int | None:
    try:
        return ipaddress.ip_address(text).version
    except ValueError:
        return None
