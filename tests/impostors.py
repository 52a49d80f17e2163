"""Listeners that are not the user's server, each on a loopback port of its own."""

import contextlib
import socket
import threading

import rig
from outboard.wire import proof
from outboard.wire.address import HostPort


@contextlib.contextmanager
def impostor(behave):
    """`behave` gets the connection, once the client has sent its opening."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(rig.PATIENCE)

        def serve():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                behave(connection)

        thread = threading.Thread(target=serve)
        thread.start()
        yield HostPort(*listener.getsockname())
        thread.join()


def echo_the_proof(protocol, heard=None):
    """Speak the protocol, and show the client's proof as the server's own."""

    def behave(connection):
        connection.sendall(proof.new_opening(protocol))
        greeting = connection.recv(4096)
        connection.sendall(greeting[: proof.PROOF_BYTES] + proof.with_length(b""))
        with contextlib.suppress(ConnectionError):
            greeting += connection.recv(4096)
        if heard is not None:
            heard.append(greeting)

    return behave
