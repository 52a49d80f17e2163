"""Each way of failing to connect gives one error, with the address and the next step."""

import socket

import pytest
import torch

import rig
from impostors import echo_the_proof, impostor
from outboard.errors import ServerUnreachable
from outboard.remote import dial
from outboard.wire import proof
from outboard.wire.handshake import Hello

FIRST_USE = """
    import torch, outboard, rgpu
    try:
        print(torch.tensor(2.0).to("rgpu").item())
    except outboard.OutboardError as error:
        print(error)
"""
OTHER_TORCH = "import torch; torch.__version__ = '2.5.1'"


def first_use(**variables):
    return rig.output_of(rig.python(FIRST_USE, **variables))


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def test_no_server(closed_port):
    said = first_use(RGPU_OPSERVER=closed_port)
    assert f"Nothing is listening at {closed_port}" in said and "outboard serve" in said


@pytest.mark.parametrize(
    ("behave", "words"),
    [
        (lambda connection: connection.recv(1), "no answer in 0.5 s"),
        (lambda connection: None, "closed the connection without an answer"),
        (lambda connection: connection.send(b"HTTP/1.1 400\r\n"), "not an outboard server"),
        (echo_the_proof(proof.DEVICE), "could not prove that it has the token"),
    ],
)
def test_a_listener_that_is_not_a_server(behave, words, monkeypatch):
    monkeypatch.setattr(dial, "DIAL_SECONDS", 0.5)
    with impostor(behave) as address, pytest.raises(ServerUnreachable, match=words) as caught:
        dial.dial(address, rig.TOKEN, Hello(""))
    assert str(address) in str(caught.value) and "RGPU_OPSERVER" in str(caught.value)


@pytest.mark.parametrize(("token", "words"), [("wrong", "token is wrong"), (None, "needs a token")])
def test_a_bad_token(server, token, words):
    said = first_use(RGPU_TOKEN=token)
    assert words in said and server.address in said and "RGPU_TOKEN" in said
    assert rig.TOKEN not in said + server.log()


def test_a_client_finds_the_token_that_its_users_server_made(tmp_path):
    variables = {"RGPU_TOKEN": None, "XDG_CONFIG_HOME": tmp_path}
    with rig.serving(**variables) as server:
        assert first_use(RGPU_OPSERVER=server.address, **variables) == "2.0"


def test_a_malformed_address():
    assert "RGPU_OPSERVER is '127.0.0.1:97x'" in first_use(RGPU_OPSERVER="127.0.0.1:97x")


@pytest.mark.slow
def test_another_torch_is_refused_unless_allowed():
    source = """
        import torch, rgpu
        from outboard.device.planning import traits
        x = torch.ones(2).to("rgpu")
        traits.schema_digest = lambda schema: 0  # As if the next operation had changed.
        try:
            x.flip(0).cpu()
        except NotImplementedError as error:
            print(x.tolist(), error)
    """
    with rig.serving(command=rig.command_of(OTHER_TORCH)) as server:
        said = first_use(RGPU_OPSERVER=server.address)
        done = rig.python(source, RGPU_OPSERVER=server.address, RGPU_ALLOW_VERSION_MISMATCH=1)
    assert "2.5.1" in said and torch.__version__ in said and "RGPU_ALLOW_VERSION_MISMATCH" in said
    assert "UserWarning" in done.stderr and "2.5.1" in done.stderr
    assert done.stdout.startswith("[1.0, 1.0] aten::flip") and "another schema" in done.stdout


@pytest.mark.slow
def test_a_program_that_uses_only_the_cpu_needs_no_server(closed_port):
    source = """
        import torch, rgpu
        torch.manual_seed(0)
        w = torch.ones(2, requires_grad=True)
        w.sum().backward()
        torch.optim.Adam([w]).step()
        print(rgpu.stats()["messages"], torch.rgpu.is_available(), torch.rgpu.device_count())
    """
    done = rig.python(source, RGPU_OPSERVER=closed_port)
    assert rig.output_of(done) == "0 False 0"
    assert done.stderr.count("Nothing is listening") == 1


def test_a_server_that_is_not_there_is_a_connection_error(connect):
    with socket.socket() as closed, pytest.raises(ConnectionError, match="Nothing is listening"):
        closed.bind(("127.0.0.1", 0))
        connect(f"127.0.0.1:{closed.getsockname()[1]}")
