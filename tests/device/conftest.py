import pytest
import torch

import rgpu
import rig
from proxy import Proxy

if rig.DEVICE == "cuda":
    torch.backends.cudnn.allow_tf32 = False  # Results are compared with the CPU's.


@pytest.fixture(scope="module", autouse=True)
def with_server(server):
    """This comes before a file's own fixtures, which may use the device."""


@pytest.fixture(autouse=True)
def no_unread_failure():
    torch.manual_seed(0)
    yield
    torch.rgpu.synchronize()


@pytest.fixture
def connect(monkeypatch):
    """Return a function that gives this process a new session at an address, for one test."""

    def new_session(address, **variables):
        rgpu.reset()
        for name, value in {"RGPU_OPSERVER": address, **variables}.items():
            monkeypatch.setenv(name, str(value))
        torch.rgpu.synchronize()

    yield new_session
    rgpu.reset()
    monkeypatch.undo()


@pytest.fixture
def proxy(server, connect):
    """This process's session goes through the proxy, to the shared server."""
    with Proxy(server.port) as between:
        connect(between.address)
        yield between
        rgpu.reset()


@pytest.fixture
def own_server(connect):
    with rig.serving() as server:
        connect(server.address)
        yield server


@pytest.fixture(scope="module")
def every_read_asks(server):
    """For a file that checks the server's own bytes, which a kept value would hide."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RGPU_KEEP_VALUES", "0")
        rgpu.reset()
        yield
        rgpu.reset()
