"""What the last release stored opens whole. Nothing in the changelog can excuse a failure here."""

import contextlib
import json
import shutil
import sqlite3

import msgspec
import pytest

import released
from outboard import credentials, stored
from outboard.errors import BadSetting
from outboard.gpus.records import Gpu, Machine
from outboard.leases import policy, protocol, workspaces
from outboard.leases.broker import Broker, Caller
from outboard.leases.store import FORMAT_VERSION, Store
from outboard.process.table import Process, Processes
from outboard.remote import deployment
from outboard.remote.agent.base import read_record
from outboard.remote.target import Target
from outboard.schedulers import sites

FILES = released.FOLDER / "files"
TOKEN = "0123456789abcdef" * 4


def copied(name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(FILES / name, path)
    path.chmod(0o600)
    return path


def test_the_token(tmp_path, monkeypatch):
    monkeypatch.delenv("RGPU_TOKEN")
    monkeypatch.setattr(credentials, "token_path", lambda: copied("token.toml", tmp_path / "t"))
    assert credentials.ensure_token() == TOKEN


def test_deployment_records():
    target = deployment.completed(Target("gpubox"), read_record(FILES / "choices.json"))
    assert (target.device, target.remote_port, target.cache_gb) == ("cuda:1", 9800, 5)
    assert target.remote_python == "~/envs/lab/bin/python"
    record = read_record(FILES / "server.json")
    assert record == json.loads((FILES / "server.json").read_text())
    found = {"sessions": 0, "is_held": False, "has_tcp_client": False}
    server = msgspec.convert(record | found, deployment.Server)
    assert (str(server.address), server.token, server.is_ready) == ("127.0.0.1:9800", TOKEN, True)


def test_a_site_profile():
    site = sites.load(str(FILES / "site.toml"))
    assert (site.scheduler, site.gpus_per_node, site.needs_account) == ("pbs", 4, True)
    assert site.queues and site.modules and site.plugin and site.variables


def test_a_host_policy():
    assert policy.load(FILES / "host.toml") == policy.Policy(
        *(policy.FORMAT.version, "/run/lab/host.sock", "/var/lib/lab/leases.db", ("ann",)),
        *(2, 12 * 3600, 1200, 300, "always"),
        users={"ann": policy.Limits(4)},
        groups={"staff": policy.Limits(None, 2 * 86400)},
    )


def test_a_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTBOARD_ENGINE", "true")
    monkeypatch.setattr(workspaces, "_folder", lambda: tmp_path)
    copied("workspace.json", tmp_path / "lab.json")
    spec = workspaces.Workspace("lab", pytest.fail).spec()
    assert (spec.image, spec.num_gpus) == ("docker.io/pytorch/pytorch", 2)
    assert (spec.folder, spec.has_snapshot) == ("/home/ann/workspace/lab", True)


class AsItWas(Processes):
    """The host on which leases.db was written. GPU 2 is idle, and GPU 1 is being drained."""

    def __init__(self, path):
        self.now, self.signalled = 2900.0, []
        gpus = tuple(Gpu(n, f"GPU-{n}", utilization=0 if n == 2 else 50) for n in range(4))
        clocks = [lambda: self.now] * 2
        self.broker = Broker(
            Store(path), policy.Policy(1), lambda: Machine(gpus=gpus), self, *clocks
        )

    def boot_id(self):
        return "boot"

    def find(self, pid):
        return Process(pid, pid, 5001) if 12 <= pid <= 16 else None

    def every(self):
        return list(map(self.find, range(12, 17)))

    def send(self, process, number):
        self.signalled.append(process.pid)

    def look(self, lease=None):
        return self.broker.handle(Caller(5001, 12), protocol.Look(lease, is_fresh=True))


def query(path, text):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(text).fetchall()


def test_a_lease_database_keeps_its_leases_their_warnings_and_its_history(tmp_path):
    host = AsItWas(path := copied("leases.db", tmp_path / "leases.db"))
    events = query(path, "SELECT * FROM events")
    host.now += 300
    seen = host.look(1)
    assert [(each.label, each.state, each.reason, each.gpus) for each in seen.leases] == [
        ("job12.py", "warned", "expired", ["GPU-0"]),
        ("job13.py", "warned", "maintenance", ["GPU-1"]),
        ("job14.py", "warned", "idle", ["GPU-2"]),
        ("job15.py", "active", None, ["GPU-3"]),
    ]
    assert [each.seconds_left for each in seen.leases[:3]] == [300] * 3
    assert ([each.id for each in seen.queue], seen.lease.reason) == ([6], "finished")
    assert "a new fan" in seen.gpus[1].reason and query(path, "SELECT * FROM events") == events
    assert query(path, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    used = host.broker.handle(Caller(5001, 12), protocol.Usage(1e9)).usage
    assert [(each.leases, each.used_gpu_hours) for each in used] == [(5, None)]
    host.now += 300
    assert [each.state for each in host.look().leases[:2]] == ["stopping"] * 2
    assert host.signalled == [12, 13]


def test_a_file_passes_through_each_migration_from_its_own_version_on(tmp_path):
    steps = [lambda fields, n=n: fields | {"steps": [*fields["steps"], n]} for n in (1, 2)]
    kind, path = stored.Format(json.loads, 100, migrations=steps), tmp_path / "file"
    for version, expected in ((1, [1, 2]), (2, [2]), (3, [])):
        stored.write(path, b'{"version": %d, "steps": []}' % version)
        assert kind.read(path, dict) == {"version": 3, "steps": expected}
    for version in (b"4", b"0", b'"1"'):
        stored.write(path, b'{"version": %b}' % version)
        with pytest.raises(BadSetting, match="version"):
            kind.read(path, dict)
    with pytest.raises(FileExistsError):
        stored.write(path, b"other", may_replace=False)
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
