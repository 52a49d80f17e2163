"""Which files travel, and where a fetched one may land."""

import json
import os
import subprocess

import pytest

from outboard.errors import BadSetting, CannotRun, ProtocolError
from outboard.remote.agent.channel import MARK, checksum, encode
from outboard.remote.messages import Decoder, Message
from outboard.remote.target import Target
from outboard.runs import landing, project, records
from outboard.runs.project import Project


@pytest.fixture(params=["git", "plain"])
def root(request, tmp_path, monkeypatch):
    (root := tmp_path / "project").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("HOME", str(tmp_path))
    if request.param == "git":
        subprocess.run(["git", "init", "-q"], check=True)
    return root


def write(root, *paths, data=b""):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)


def sent(*includes):
    return {path for path in Project.here().files(includes) if not path.endswith(".gitignore")}


@pytest.mark.parametrize("form", ["{}", "\ufeff{}", "{}\n\n", "crlf"])
def test_a_gitignore_counts_however_it_was_saved(root, form):
    text = "secret.txt\n# a comment\n\ndata/\n*.pt  \n!keep.pt"
    text = text.replace("\n", "\r\n") + "\r\n" if form == "crlf" else form.format(text)
    write(root, ".gitignore", data=text.encode())
    write(root, "sub/.gitignore", data=b"/own\n!inner.pt")
    wanted = {"a.py", "keep.pt", "own", "sub/inner.pt", "sub/deeper/own"}
    write(root, *wanted, "secret.txt", "data/keep.pt", "x.pt", "sub/own", "sub/secret.txt")
    assert sent() == wanted and sent("data", "./x.pt") == wanted | {"data/keep.pt", "x.pt"}


@pytest.mark.parametrize("data", ["a\nb".encode("utf-16"), "a".encode("utf-16-le"), b"a\rb\r"])
def test_a_gitignore_that_git_would_misread_is_refused(root, data):
    write(root, "sub/.gitignore", data=data)
    write(root, "sub/a")
    with pytest.raises(CannotRun, match="Save it as UTF-8"):
        sent()


def test_environments_links_and_odd_files(root, tmp_path):
    write(root, "a.py", "venv/pyvenv.cfg", "venv/lib/x", "conda/conda-meta/h", "__pycache__/a.pyc")
    write(root, ".env", "inner/code.py", "inner/key")
    subprocess.run(["git", "init", "-q", "inner"], check=True)
    write(root, "inner/.git/info/exclude", data=b"key")
    write(root, ".gitignore", data=b"out/")
    write(tmp_path, "elsewhere/secret")
    (root / "link").symlink_to(tmp_path / "elsewhere")
    (root / "out/logs").mkdir(parents=True)
    os.mkfifo(root / "pipe")
    dot_files = {".env"} if (root / ".git").exists() else set()
    assert sent() == {"a.py", "link", "inner/code.py", "out/logs"} | dot_files
    assert sent("link") - sent() == {"link/secret"} and "link" not in sent("link")
    for given, words in [
        ("../elsewhere", "outside"),
        ("venv/lib", "environment"),
        ("no", "no such"),
    ]:
        with pytest.raises(CannotRun, match=words):
            sent(given)


def test_a_tracked_folder_that_became_a_link_is_not_followed(root, tmp_path):
    write(root, "config/key")
    subprocess.run(["git", "add", "."], check=False, capture_output=True)
    (root / "config").rename(tmp_path / "private")
    (root / "config").symlink_to(tmp_path / "private")
    assert sent() == {"config"}


def test_a_large_folder_is_refused_with_its_largest_parts(root, monkeypatch):
    write(root, "a.py", "data/one", "model.bin")
    os.truncate(root / "data/one", 50 << 30)
    os.truncate(root / "model.bin", 600 << 20)
    with pytest.raises(CannotRun, match=r"limit is 1.0 GiB.*\n  50.0 GiB  data\n  600 MiB  model"):
        sent()
    assert len(sent("data")) == 3
    monkeypatch.setattr(project, "MAX_FILES", 2)
    with pytest.raises(CannotRun, match="over 2 files"):
        sent("data")


def test_the_home_folder_is_no_project(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    for folder in (root, root.parent):
        monkeypatch.chdir(folder)
        with pytest.raises(CannotRun, match="your home"):
            sent()
    write(root, "work/a.py", ".ssh/id")
    monkeypatch.chdir(root / "work")
    assert sent() == {"a.py"}


def test_where_nothing_may_land(tmp_path):
    write(tmp_path, "env/pyvenv.cfg", "real/x")
    (tmp_path / "link").symlink_to("real")
    refused = ["", "/etc/x", "../x", "a/../../x", "a//b", "./a", "a\0", "link/x", "env/bin/python"]
    refused += [".git", ".git/config", "sub/.Git/x", ".g\u200cit/x", "pyvenv.cfg", "a/conda-meta/x"]
    assert [path for path in refused if not landing.objection_to(tmp_path, path)] == []
    assert not any(
        landing.objection_to(tmp_path, p) for p in ("real/x", ".gitignore", "..a", "link")
    )
    outward = ["/etc", "../../x", "../link/../..", "../.git", "../env/bin", "b/../../.."]
    assert [t for t in outward if not landing.objection_to_link(tmp_path, "a/l", t)] == []
    assert not any(landing.objection_to_link(tmp_path, "a/l", t) for t in ("x", "../real/x", ".."))


def test_messages_are_the_same_however_the_stream_is_cut():
    body = b"\n" + MARK.encode() + b'["done",1,null]\n'
    stream = b"Hi\nno end" + b"".join(
        MARK.encode() + encode(*each)
        for each in [("piece", 0, body + checksum(body)), ("done", "é", None)]
    )
    for size in (1, 7, len(stream)):
        decoder = Decoder()
        found = [
            m for at in range(0, len(stream), size) for m in decoder.feed(stream[at : at + size])
        ]
        assert found == [Message("piece", 0, body), Message("done", "é")]
        assert list(decoder.stray) == ["Hi"]
    for head in (
        b"[1]",
        b'["a",0,-1]',
        b'["a",0,99999999999]',
        b"[" * 100_000,
        b'["a",0,6]\nstray',
    ):
        with pytest.raises(ProtocolError):
            Decoder().feed(MARK.encode() + head + b"\n")


def test_a_runs_record_has_a_version_and_a_newer_one_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    target = Target("me@box", 2222, "key", ("A=b",), ssh_config="config")
    (record := records.RunRecord.new(target, tmp_path, "Über Train.py")).save()
    again = records.RunRecord.named(record.name).target
    assert (again.ssh_options, again.identity) == (("A=b",), os.path.abspath("key"))
    (file,) = tmp_path.rglob("*.json")
    assert json.loads(file.read_text())["version"] == 1 and file.stat().st_mode & 0o077 == 0
    file.write_text('{"version": 2}')
    with pytest.raises(BadSetting, match="Upgrade outboard"):
        records.RunRecord.named(record.name)
    assert records.RunRecord.every(print) == [] and file.read_text() == '{"version": 2}'
