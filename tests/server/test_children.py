import socket

import pytest

from outboard.server.listener.children import Child, Lines


@pytest.mark.parametrize("start", ["[W101", "[W930", "[W1231", "W0101"])
def test_a_repeated_warning_is_logged_once_in_any_month(start):
    logged = []
    near, far = socket.socketpair()
    with near, far:
        output, reports = Lines(near), Lines(near, is_open=False)
        child = Child("", 1, 0, reports, output, None, lambda line, _: logged.append(line), None)
        for second, words in enumerate(["resized", "resized", "other", "resized"]):
            far.sendall(f"{start} 02:54:2{second}.420599729 Resize.cpp:35] {words}\n".encode())
        child.read(pytest.fail)
    assert [line.split()[-1] for line in logged] == ["resized", "other"]
