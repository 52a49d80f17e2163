import os
import signal
import socket
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import mock_gpus
import rig

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A job in the background ignores SIGINT, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The same under nohup. No child keeps this.
    signal.signal(signal.SIGHUP, lambda *_: None)
# PyTorch's test helpers ask for the device as they are imported. They must find no user's server.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
NO_SERVER = os.environ["RGPU_OPSERVER"] = f"127.0.0.1:{_closed_port.getsockname()[1]}"


def pytest_collection_modifyitems(config, items):
    other = [item for item in items if is_in_the_other_half(item)]
    config.hook.pytest_deselected(items=other)
    items[:] = [item for item in items if not is_in_the_other_half(item)]


def is_in_the_other_half(item):
    half = str(zlib.crc32(item.nodeid.encode()) % 2)
    return item.get_closest_marker("slow") and rig.HALF not in ("", half)


def pytest_runtest_setup(item):
    # Asked in a child: a process that has registered rgpu cannot use a local GPU.
    if item.get_closest_marker("gpu") and not rig.has_gpu():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("slow") and not rig.RUNS_SLOW_TESTS:
        pytest.skip("is slow: CI and `make test-full` run it")
    if item.get_closest_marker("values") and not rig.HAS_VALUES:
        pytest.skip("needs computed values")
    if item.get_closest_marker("cuda_server") and rig.DEVICE == "cpu":
        pytest.skip("needs TEST_DEVICE=stand-in or cuda")
    if item.get_closest_marker("stand_in") and rig.DEVICE != "stand-in":
        pytest.skip("needs TEST_DEVICE=stand-in")
    if item.get_closest_marker("two_devices") and rig.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("cpu_server") and rig.DEVICE != "cpu":
        pytest.skip("needs a CPU server")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    """Keep the user's own settings, token file and servers out of every test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("RGPU_", "OUTBOARD_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("RGPU_TOKEN", rig.TOKEN)
        for name, value in rig.device_variables(tmp_path_factory.mktemp("device")).items():
            patch.setenv(name, value)
        patch.setenv("RGPU_OPSERVER", NO_SERVER)
        yield


@pytest.fixture(scope="session")
def shared_server(private_settings):
    """It starts when a test first asks for it. TEST_DEVICE chooses its device."""
    with rig.serving(*(("--devices", "2") if rig.DEVICE == "cpu" else ())) as server:
        yield server


@pytest.fixture(scope="module")
def server(shared_server):
    """The server that RGPU_OPSERVER names, here and in children, for the rest of the file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RGPU_OPSERVER", shared_server.address)
        yield shared_server


@pytest.fixture(scope="session")
def mock_libraries(tmp_path_factory):
    return mock_gpus.build(tmp_path_factory.mktemp("nvidia"))


@pytest.fixture
def machine(mock_libraries, tmp_path):
    return mock_gpus.Machine(mock_libraries, tmp_path)
