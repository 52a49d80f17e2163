"""How a connection starts, for the device and the shim: each side proves that it has the token.

1. Each sends an opening: its protocol, that protocol's version, and a random nonce.
2. The client sends its proof, and then its hello.
3. The server sends its own proof, and then its answer. To a wrong proof it sends only zeros.

A proof is an HMAC-SHA256, under the token, of the sender's role and both openings. So the token
never travels, and a proof is good for one connection in one direction. The server opens without
waiting, which spares a round trip through a tunnel. An opening starts the same way in every
version, so two releases can tell that they differ. `shim/csrc/dial.cpp` is the shim's client.
"""

import hmac
import secrets
import struct
from dataclasses import dataclass

from outboard.errors import ProtocolError

PREAMBLE = struct.Struct("<8sHI")  # magic, version, bytes of the nonce
LENGTH = struct.Struct("<I")  # Before the body of a hello or an answer.
NONCE_BYTES = PROOF_BYTES = 32
OPENING_BYTES = PREAMBLE.size + NONCE_BYTES
MAX_HELLO_BYTES = 8 << 10
REJECTION = bytes(PROOF_BYTES)


@dataclass(frozen=True)
class Protocol:
    magic: bytes
    version: int


DEVICE, SHIM = Protocol(b"OBDEVICE", 5), Protocol(b"OBCUSHIM", 3)


class OtherVersion(ProtocolError):
    """The peer is another release of outboard."""


def new_opening(protocol: Protocol) -> bytes:
    preamble = PREAMBLE.pack(protocol.magic, protocol.version, NONCE_BYTES)
    return preamble + secrets.token_bytes(NONCE_BYTES)


def check_opening(data: bytes, protocol: Protocol) -> None:
    """Raise if the bytes that have come so far cannot start this protocol."""
    if not protocol.magic.startswith(data[: len(protocol.magic)]):
        raise ProtocolError("It does not speak outboard's protocol.")
    if (
        len(data) >= PREAMBLE.size
        and (version := PREAMBLE.unpack_from(data)[1]) != protocol.version
    ):
        raise OtherVersion(
            f"It speaks version {version} of the protocol, and this side {protocol.version}.",
            "Install the same release of outboard on both sides.",
        )


def prove(token: str, role: bytes, client_opening: bytes, server_opening: bytes) -> bytes:
    return hmac.digest(token.encode(), role + client_opening + server_opening, "sha256")


def with_length(body: bytes) -> bytes:
    return LENGTH.pack(len(body)) + body


def length_of(data: bytes, limit_bytes: int) -> int:
    size: int = LENGTH.unpack_from(data)[0]
    if size > limit_bytes:
        raise ProtocolError(f"Its handshake has {size} bytes; the limit is {limit_bytes}.")
    return size


class Challenge:
    """The server's side. Send `opening`, feed it until no bytes are missing, and send `verdict`."""

    _HELLO_AT = OPENING_BYTES + PROOF_BYTES + LENGTH.size

    def __init__(self, protocol: Protocol, token: str) -> None:
        self.opening = new_opening(protocol)
        self._protocol, self._token, self._heard = protocol, token, b""

    @property
    def missing_bytes(self) -> int:
        """Reading no more than this leaves what follows the hello in the socket."""
        if len(self._heard) < self._HELLO_AT:
            return self._HELLO_AT - len(self._heard)
        size = length_of(self._heard[self._HELLO_AT - LENGTH.size :], MAX_HELLO_BYTES)
        return self._HELLO_AT + size - len(self._heard)

    def feed(self, data: bytes) -> None:
        self._heard += data
        check_opening(self._heard, self._protocol)

    def verdict(self) -> tuple[bytes, bytes | None]:
        """Return what to send, and the client's hello if its proof is right."""
        theirs, shown = self._heard[:OPENING_BYTES], self._heard[OPENING_BYTES:][:PROOF_BYTES]
        if not hmac.compare_digest(shown, prove(self._token, b"client", theirs, self.opening)):
            return REJECTION, None
        return prove(self._token, b"server", theirs, self.opening), self._heard[self._HELLO_AT :]
