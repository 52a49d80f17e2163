"""The secret that a client and its server share: RGPU_TOKEN, or else the user's token file."""

import os
import secrets
import tempfile
import tomllib
from pathlib import Path

from outboard import private, settings
from outboard.errors import BadSetting

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4096


def token_path() -> Path:
    return settings.config_folder() / "token.toml"


def new_token() -> str:
    return secrets.token_hex(32)


def find_token() -> str:
    """Return the user's token, or "" when there is none."""
    return settings.TOKEN.read() or _read(token_path())


def ensure_token() -> str:
    """Return the user's token, and make the file if there is none yet."""
    if token := find_token():
        return token
    path = token_path()
    try:
        private.make_folder(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Made with mode 0600.
            draft.write(f'version = {FORMAT_VERSION}\ntoken = "{new_token()}"\n')
            draft.flush()
            os.link(draft.name, path)  # Unlike a rename, this never replaces another server's.
    except FileExistsError:
        pass
    except OSError as error:
        raise BadSetting(
            f"Cannot write the token file {path}: {error.strerror}.", "Set RGPU_TOKEN instead."
        ) from error
    if token := _read(path):
        return token
    raise BadSetting(f"Cannot make the token file {path}.", "Set RGPU_TOKEN instead.")


def _read(path: Path) -> str:
    start_again = "Delete it and restart `outboard serve` to get a new token, or set RGPU_TOKEN."
    try:
        with path.open("rb") as file:
            data, mode = file.read(MAX_FILE_BYTES + 1), os.fstat(file.fileno()).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise BadSetting(f"Cannot read {path}: {error.strerror}.", start_again) from error
    if mode & 0o077:
        raise BadSetting(f"Other users can open the token file {path}.", "Run `chmod 600` on it.")
    try:
        fields = tomllib.loads(data.decode("utf-8-sig")) if len(data) <= MAX_FILE_BYTES else {}
    except ValueError:
        fields = {}
    version, token = fields.get("version"), fields.get("token")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BadSetting(
            f"{path} has format version {version}, and this outboard reads {FORMAT_VERSION}.",
            "Upgrade outboard, or set RGPU_TOKEN.",
        )
    if version != FORMAT_VERSION or not isinstance(token, str) or not token.strip():
        raise BadSetting(f"The token file {path} is damaged.", start_again)
    return token.strip()
