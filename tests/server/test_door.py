"""What is turned away, while sessions go on. The clients here are bare sockets."""

import contextlib
import random
import socket

import pytest
import torch

import rig
from outboard.server.listener import accept
from outboard.wire import frames, handshake, messages, proof
from outboard.wire.frames import Kind
from outboard.wire.handshake import Hello, Refusal, Resume, Welcome


@pytest.fixture(scope="module")
def server():
    with rig.serving(RGPU_SESSION_GRACE=5) as server:
        yield server


class Client:
    def __init__(self, server, request=None, token=rig.TOKEN):
        self.socket = socket.create_connection(("127.0.0.1", server.port), rig.PATIENCE)
        ours, theirs = proof.new_opening(proof.DEVICE), self.read(proof.OPENING_BYTES)
        hello = handshake.encode(Hello(str(torch.__version__), request=request))
        self.greeting = ours + proof.prove(token, b"client", ours, theirs) + hello
        self.socket.sendall(self.greeting)
        self.answer, self.frames = None, frames.Encoder()
        if self.read(proof.PROOF_BYTES) == proof.prove(token, b"server", ours, theirs):
            (size,) = proof.LENGTH.unpack(self.read(proof.LENGTH.size))
            self.answer = handshake.decode_answer(self.read(size))

    def read(self, size):
        data = self.socket.recv(size, socket.MSG_WAITALL) if size else b""
        if size and not data:
            raise ConnectionResetError
        return data if len(data) == size else data + self.read(size - len(data))

    def synchronize(self):
        body = messages.encode([messages.Synchronize()])
        number = self.frames.last_number + 1
        self.socket.sendall(self.frames.header(Kind.COMMANDS, len(body), number) + body)
        while True:
            kind, size, *_ = frames.HEADER.unpack(self.read(frames.HEADER.size))
            body = self.read(size)
            if kind == Kind.REPLY:
                return messages.decode_reply(body)


@pytest.fixture
def bystander(server):
    client = Client(server)
    yield
    assert client.synchronize() == messages.Done()
    assert isinstance(Client(server).answer, Welcome)


def read_to_the_end(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := connection.recv(4096):
            data += piece
    return data


def preamble(size):
    return proof.new_opening(proof.DEVICE) + bytes(proof.PROOF_BYTES) + proof.LENGTH.pack(size)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(4096),
        preamble(1 << 31),
        preamble(100) + b"and no more",  # Until its time is up.
    ],
    ids=["http", "random", "oversized", "half-open"],
)
def test_a_stranger_is_shut_out_with_no_answer(server, bystander, data):
    with socket.create_connection(("127.0.0.1", server.port), rig.PATIENCE) as stranger:
        stranger.sendall(data)
        assert len(read_to_the_end(stranger)) <= proof.OPENING_BYTES


@pytest.mark.parametrize("body", [b"\xc1\xc1\xc1", b"\x81\xa1x" + b"\x91" * 7997])
def test_a_malformed_hello_ends_only_its_connection(server, bystander, body, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(handshake, "encode", lambda _: proof.with_length(body))
        Client(server)


def test_a_recorded_handshake_has_no_token_and_opens_nothing(server, bystander):
    recorded = Client(server).greeting
    assert rig.TOKEN.encode() not in recorded
    with socket.create_connection(("127.0.0.1", server.port), rig.PATIENCE) as again:
        again.sendall(recorded)
        assert read_to_the_end(again)[proof.OPENING_BYTES :] == proof.REJECTION


def test_idle_connections_cannot_keep_a_client_out(server, bystander):
    with contextlib.ExitStack() as crowd:
        for _ in range(accept.MAX_HANDSHAKES + 20):
            crowd.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert Client(server).synchronize() == messages.Done()


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (frames.HEADER.pack(Kind.COMMANDS, 1 << 30, 1, 1, 0), "the limit is"),
        (frames.HEADER.pack(Kind.COMMANDS, 0, 7, 1, 0), "Frame 7 arrived"),
        (frames.HEADER.pack(Kind.COMMANDS, 1, 1, 1, 0) + b"\xc1", "malformed"),
        (frames.HEADER.pack(Kind.UPLOAD, 1, 1, 5, 0) + b"x", "no storage in slot 5"),
        (frames.HEADER.pack(Kind.REPLY, 0, 1, 1, 0), "does not send REPLY"),
    ],
)
def test_a_bad_frame_ends_only_its_own_session(server, bystander, frame, complaint):
    client = Client(server)
    client.socket.sendall(frame)
    read_to_the_end(client.socket)
    rig.wait_until(lambda: complaint in server.log())
    answer = Client(server, Resume(client.answer.session, 1, 0)).answer
    assert isinstance(answer, Refusal) and complaint in answer.cause


def test_a_resume_needs_the_token_and_shuts_out_the_old_connection(server):
    first = Client(server)
    name = first.answer.session
    assert Client(server, Resume(name, 1, 0), token="guess").answer is None
    second = Client(server, Resume(name, 5, 0))
    read_to_the_end(first.socket)
    with pytest.raises(ConnectionError):
        Client(server, Resume(name, 4, 0))  # An earlier attempt, held up on its way.
    assert second.synchronize() == messages.Done()
    assert not any(secret in server.log() for secret in (rig.TOKEN, "guess", name))
