import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

import rig

SERVE = [*rig.OUTBOARD, "serve"]


def test_it_listens_on_loopback_and_gives_each_session_a_process():
    source = """
        import sys, psutil, torch, rgpu
        torch.rgpu.synchronize()
        print(len(psutil.Process(int(sys.argv[1])).children()))
    """
    with rig.serving(command=[Path(sys.executable).with_name("rgpu-opserver")]) as server:
        assert [c.laddr for c in server.process.net_connections()] == [("127.0.0.1", server.port)]
        assert "CPU test mode" in server.log()
        done = rig.python(source, server.process.pid, RGPU_OPSERVER=server.address)
        assert rig.output_of(done) == "1"
        rig.wait_until(lambda: not server.sessions())


def test_without_cuda_it_exits_and_says_why():
    done = rig.run([*SERVE, "--port", "0"], CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert (
        "CUDA" in done.stderr and "--device cpu" in done.stderr and "Traceback" not in done.stderr
    )


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        done = rig.run([*SERVE, "--device", "cpu", "--port", port])
    assert done.returncode == 1 and f"already listening at 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize(
    "option",
    [
        "--device=gpu",
        "--device=cuda:-1",
        "--port=70000",
        "--memory-fraction=0",
        "--memory-fraction=nan",
    ],
)
def test_a_bad_option_is_wrong_usage(option):
    done = rig.run([*SERVE, option])
    assert done.returncode == 2 and option.partition("=")[0] in done.stderr


@pytest.mark.slow
def test_the_memory_fraction_limits_a_session():
    source = """
        import psutil, torch, rgpu
        for share in (0.001, 0.04):
            try:
                size = int(share * psutil.virtual_memory().total)
                print(torch.ones(size, dtype=torch.uint8, device="rgpu")[-1].item())
            except torch.OutOfMemoryError as error:
                print("CUDA out of memory." in error.args[0])
    """
    with rig.serving("--memory-fraction", "0.02") as server:
        assert rig.output_of(rig.python(source, RGPU_OPSERVER=server.address)) == "1\nTrue"


def test_the_command_line_does_not_import_torch():
    source = "import sys, outboard.cli.main; print('torch' in sys.modules)"
    assert rig.output_of(rig.python(source)) == "False"


def test_binding_beyond_loopback_warns_that_the_link_is_not_encrypted():
    # In a network namespace of its own, so that the port is never open to anyone.
    alone = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or rig.run([*alone, "true"]).returncode != 0:
        rig.lacking("unshare, with the right to make a network namespace")
    with rig.serving("--bind", "0.0.0.0", command=[*alone, *SERVE]) as server:
        assert "not encrypted" in server.log()


def test_a_bad_setting_is_named():
    done = rig.run([*SERVE, "--device", "cpu", "--port", "0"], RGPU_SESSION_GRACE="2m")
    assert done.returncode == 1 and "RGPU_SESSION_GRACE is '2m'" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's report")
@pytest.mark.parametrize(("policy", "spins"), [(None, False), ("ACTIVE", True)])
def test_a_servers_threads_do_not_spin_unless_asked_to(policy, spins):
    with rig.serving(OMP_DISPLAY_ENV="verbose", OMP_WAIT_POLICY=policy) as server:
        assert (re.search(r"GOMP_SPINCOUNT = '(\d+)'", server.log())[1] != "0") == spins


@pytest.mark.slow
def test_what_a_server_compiles_is_for_its_user_alone(tmp_path):
    source = "import torch, rgpu; torch.compile(torch.sin)(torch.ones(9, device='rgpu')).cpu()"
    (shared := tmp_path / "tmp").mkdir()
    places = {"XDG_CACHE_HOME": tmp_path, "TMPDIR": shared, "TORCHINDUCTOR_CACHE_DIR": None}
    with rig.serving(**places) as server:
        rig.output_of(rig.python(source, RGPU_OPSERVER=server.address))
    assert list(tmp_path.glob("outboard/compiled/*/inductor/*/*.py")) and not list(shared.iterdir())
    assert (tmp_path / "outboard").stat().st_mode & 0o077 == 0
