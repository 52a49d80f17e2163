"""The secret that a client and its server share: RGPU_TOKEN, or else the user's token file."""

import secrets
import tomllib
from pathlib import Path
from typing import Any

from outboard import private, settings, stored
from outboard.errors import BadSetting

_START_AGAIN = "Delete it and restart `outboard serve` to get a new token, or set RGPU_TOKEN."
FORMAT = stored.Format(tomllib.loads, 4096, _START_AGAIN)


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
        text = f'version = {FORMAT.version}\ntoken = "{new_token()}"\n'
        stored.write(path, text.encode(), may_replace=False)  # Another server may be first.
    except FileExistsError:
        pass
    except OSError as error:
        raise BadSetting(
            f"Cannot write the token file {path}: {error.strerror}.",
            "Set XDG_CONFIG_HOME to a folder that you can write, or set RGPU_TOKEN.",
        ) from error
    if token := _read(path):
        return token
    raise BadSetting(f"Cannot make the token file {path}.", "Set RGPU_TOKEN instead.")


def _read(path: Path) -> str:
    try:
        token = FORMAT.read(path, _token_in)
    except stored.Missing:
        return ""
    if path.stat().st_mode & 0o077:
        raise BadSetting(f"Other users can open the token file {path}.", "Run `chmod 600` on it.")
    return token


def _token_in(fields: dict[str, Any]) -> str:
    if not isinstance(token := fields.get("token"), str) or not token.strip():
        raise ValueError("it has no token")
    return token.strip()
