"""Parking under `outboard run --host`, through a real sshd."""

import sys

import psutil
import pytest

import rig
from proxy import Proxy
from sshd import Notebook

pytestmark = pytest.mark.slow
HOW = ("--device", "cpu", "--remote-python", sys.executable)


def parked_files(host):
    return [path for path in host.home.glob(".local/share/outboard/parked/**/*") if path.is_file()]


def test_stopping_parks_and_the_next_use_starts_the_server_again(deployed, tmp_path):
    with Notebook(deployed.run_command("--"), tmp_path) as notebook:
        expected = notebook.rehearse()
        assert "1 session(s) are parked" in rig.output_of(deployed.deploy("--stop"))
        status = deployed.status()
        (parked,) = status["parked"]
        assert status["servers"] == [] and parked["disk_bytes"] > 0
        assert 86_000 < parked["seconds_left"] <= 86_400 and "was stopped" in parked["reason"]
        assert f"PARKED session {parked['id']}: python" in deployed.deploy("--status").stdout
        logins = deployed.logins()
        assert notebook.ask("train(5)") == expected and deployed.logins() == logins
        assert notebook.errors().count("Restored") == 1 and not parked_files(deployed)

        rig.output_of(deployed.deploy("--stop"))
        rig.output_of(deployed.deploy("--end-session", deployed.status()["parked"][0]["id"]))
        assert notebook.ask("train(1)").startswith("SessionLost") and not parked_files(deployed)
        assert deployed.status()["servers"] == []
        assert notebook.ask("rgpu.reset() or begin() and train(5)") == expected


@pytest.mark.parametrize("ending", ["sys.exit()", "__import__('os').abort()"])
def test_a_program_that_ends_while_no_server_runs_leaves_nothing(deployed, tmp_path, ending):
    with Notebook(deployed.run_command("--"), tmp_path) as notebook:
        notebook.ask("begin()")
        rig.output_of(deployed.deploy("--stop"))
        assert parked_files(deployed)
        notebook.type(ending)
        notebook.process.wait(rig.PATIENCE)
    assert not parked_files(deployed) and deployed.status()["servers"] == []


def test_a_laptop_sleeps_while_its_host_reboots_and_is_upgraded(host, tmp_path):
    host.on_login("export RGPU_SESSION_GRACE=0.2")
    rig.output_of(host.deploy(*HOW, "--keep", "2h"))
    with Proxy(host.port) as link:
        host.trust(port := int(link.address.rpartition(":")[2]))
        command = host.run_command("--", port=port)
        with Notebook(command, tmp_path, RGPU_RECONNECT_SECONDS=1) as notebook:
            expected = notebook.rehearse()
            link.server_port = None
            link.cut()
            rig.wait_until(lambda: host.status()["parked"])
            assert 7000 < host.status()["parked"][0]["seconds_left"] <= 7200
            assert notebook.ask("weight.sum().item()").startswith("SessionUnreachable")
            psutil.Process(host.status()["servers"][0]["pid"]).terminate()
            rig.output_of(host.deploy("--cache-gb", "1", "--force"))
            link.server_port = host.port
            rig.wait_until(lambda: "[" in notebook.ask("weight.clone().tolist()")[:1])
            assert notebook.ask("train(5)") == expected and len(host.status()["servers"]) == 2

            rig.output_of(host.deploy("--stop"))
            rig.output_of(host.deploy("--remove"))
            assert notebook.ask("train(1)").startswith("SessionLost")
            assert not (host.home / ".local/share/outboard").exists()


def test_a_tunnel_whose_logins_were_refused_tries_again_at_the_next_use(deployed, tmp_path):
    keys = deployed.folder / "id.pub"
    with Notebook(deployed.run_command("--"), tmp_path) as notebook:
        expected, allowed = notebook.rehearse(), keys.read_text()
        keys.write_text("")
        try:
            next(child for child in notebook.process.children() if child.name() == "ssh").kill()
            rig.wait_until(lambda: "at the device's next use" in notebook.errors())
        finally:
            keys.write_text(allowed)
        assert notebook.ask("train(5)") == expected


def test_a_program_that_connected_itself_comes_back_too(deployed, tmp_path):
    options = {"ssh_port": deployed.port, "ssh_options": deployed.options}
    options["identity"] = str(deployed.folder / "id")
    with Notebook([], tmp_path) as notebook:
        notebook.ask(f"rgpu.connect('127.0.0.1', **{options!r})")
        expected = notebook.rehearse()
        rig.output_of(deployed.deploy("--stop"))
        assert notebook.ask("train(5)") == expected
        rig.output_of(deployed.deploy("--stop"))
        notebook.type("sys.exit()")
        assert notebook.process.wait(rig.PATIENCE) == 0 and not parked_files(deployed)
