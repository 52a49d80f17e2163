import pytest
from hypothesis import given
from hypothesis import strategies as st

from outboard.errors import ProtocolError
from outboard.wire import handshake, proof
from outboard.wire.handshake import Hello

HELLO = Hello("2.13.0")


def greeting(token, challenge, role=b"client"):
    opening = proof.new_opening(proof.DEVICE)
    shown = proof.prove(token, role, opening, challenge.opening)
    return opening + shown + handshake.encode(HELLO)


def hear(challenge, stream, piece=1000):
    """Return what was left unread."""
    while missing := min(challenge.missing_bytes, piece):
        challenge.feed(stream[:missing])
        stream = stream[missing:]
    return stream


@given(st.text(min_size=1, max_size=50), st.integers(1, 30), st.binary(max_size=9))
def test_a_hello_is_read_without_touching_what_follows_it(token, piece, after):
    challenge = proof.Challenge(proof.DEVICE, token)
    assert hear(challenge, greeting(token, challenge) + after, piece) == after
    verdict, hello = challenge.verdict()
    assert verdict != proof.REJECTION and handshake.decode_hello(hello) == HELLO


def test_a_proof_is_good_for_one_token_one_connection_and_one_direction():
    earlier = proof.Challenge(proof.DEVICE, "secret")
    for make in (
        lambda challenge: greeting("secrét", challenge),
        lambda challenge: greeting("secret", earlier),
        lambda challenge: greeting("secret", challenge, role=b"server"),
    ):
        challenge = proof.Challenge(proof.DEVICE, "secret")
        hear(challenge, make(challenge))
        assert challenge.verdict() == (proof.REJECTION, None)


def test_another_protocol_is_refused_at_its_first_byte():
    with pytest.raises(ProtocolError, match="does not speak"):
        proof.Challenge(proof.DEVICE, "secret").feed(b"G")


def test_an_oversized_hello_is_refused_before_its_body():
    start = proof.new_opening(proof.DEVICE) + bytes(proof.PROOF_BYTES) + proof.LENGTH.pack(1 << 30)
    with pytest.raises(ProtocolError, match="the limit is 8192"):
        hear(proof.Challenge(proof.DEVICE, "secret"), start)


def test_another_protocol_version_is_named():
    with pytest.raises(proof.OtherVersion, match="version 99"):
        proof.check_opening(proof.PREAMBLE.pack(proof.DEVICE.magic, 99, 0), proof.DEVICE)


@pytest.mark.parametrize(
    ("hello", "complaint"),
    [
        (Hello("2.13.1+cu130"), None),
        (Hello("2.11.0", allow_version_mismatch=True), None),
        (Hello("2.1.3"), "torch 2.13.0+cpu, and this program 2.1.3"),
    ],
)
def test_a_hello_is_judged_by_its_release(hello, complaint):
    refusal = handshake.check_release(hello, "2.13.0+cpu")
    assert refusal is None if complaint is None else complaint in refusal.cause
