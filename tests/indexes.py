"""Small packages in a folder that pip can install from, and a mirror of Pythons for uv."""

import base64
import hashlib
import json
import os
import platform
import shlex
import sys
import tarfile
import zipfile
from pathlib import Path


def wheel(folder, name, version, requires=(), command=None):
    """Its module has `VERSION`, and its command prints that of the module that it is given."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"import sys\nVERSION = {version!r}\n"
        "def main(): print(__import__(sys.argv[1]).VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{command} = {name}:main"
        if command
        else "",
    }
    rows = [f"{path},sha256={_digest(text)},{len(text)}" for path, text in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*rows, f"{info}/RECORD,,"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def _digest(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def only_from(folder):
    """Return the line of a profile under which pip uses no network."""
    return f"export PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 PIP_FIND_LINKS={folder}\n"


def usual_pip():
    """Return the lines of a profile that give a host the tests' own settings for pip."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())


def python_mirror(folder):
    """Offer this Python as uv's download. Return the line of a profile that leads there."""
    folder.mkdir()
    base, version = Path(sys.base_prefix), "{}.{}".format(*sys.version_info)
    left_out = ("site-packages", "__pycache__", "test", "idlelib")
    with tarfile.open(archive := folder / "python.tar.gz", "w:gz", compresslevel=1) as tar:
        tar.add(os.path.realpath(sys.executable), f"python/bin/python{version}")
        tar.add(
            base / f"lib/python{version}",
            f"python/lib/python{version}",
            filter=lambda member: None if Path(member.name).name in left_out else member,
        )
    major, minor, patch = sys.version_info[:3]
    download = {"name": "cpython", "arch": {"family": platform.machine(), "variant": None}}
    download |= {"os": "linux", "libc": "gnu", "major": major, "minor": minor, "patch": patch}
    download |= {"prerelease": "", "url": archive.as_uri(), "sha256": None, "variant": None}
    key = f"cpython-{major}.{minor}.{patch}-linux-{platform.machine()}-gnu"
    (folder / "list.json").write_text(json.dumps({key: download}))
    return f"export UV_PYTHON_DOWNLOADS_JSON_URL={folder}/list.json\n"
