"""Mask what looks like a secret, and home folders, in text that is about to be shared.

A secret is known by its value, by the rules of detect-secrets, by the name before it, or by being
random. Masking text twice gives the same as masking it once.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from outboard.credentials import find_token
from outboard.diagnose.report.randomness import random_spans
from outboard.errors import BadSetting

HIDDEN = "[removed]"
_MIN_SECRET_CHARS = 6
_PHRASE = r"(?i:(?:pass(?:w(?:or)?d|phrase|code)|secret)(?:s|_\w{1,40})?|authorization|cookie)"
_NAME = (
    rf"(?:{_PHRASE}|(?i:token|pwd|credentials?|signature|(?:api|access|secret|private).?keys?)"
    r"|(?<![A-Za-z])(?i:key|sig|auth|pw|pin|dsn)|(?<=[a-z])(?:Key|Auth|Pass)|(?<=[_.-])(?i:pass))"
    r"(?i:_id)?(?![A-Za-z0-9_(-])"
)
_QUOTED = r"""[bfru]?(?:\\+"[^\n]*?(?:\\+"|$)|"[^"\n]*"?|'[^'\n]*'?)"""
_LEADS_TO = (
    r"""(?>[\\"'\]]*[ \t]*(?:: \w+ =|=>|:=|=|%3[AD]|provided:|:(?!:)|\.{3,})|\\*["'],|>)[ \t]*"""
)
_NO_SECRET = rf"(?!(?:None|True|False|null|\d{{1,4}})\b|{re.escape(HIDDEN)}|[ \t=:.])"
_BRACKETED = r"[(\[][^\n)\]]*[)\]]?"
_WORD = r"""[^\s"'`&<]+"""
# The group of each is what is masked.
_BY_CONTEXT = (
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*?(?:-----END [A-Z ]*-----|\Z))",
    r"://([^\s/]{1,500})@",
    r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})",
    rf"{_NAME}{_LEADS_TO}{_NO_SECRET}({_QUOTED}|{_BRACKETED}|{_WORD})",
    rf"{_NAME}: *[|>]?-?\n[ \t]+{_NO_SECRET}([^\n]+)",
    rf"Secret\w*\(({_QUOTED})",
    r"\blogin \S+ password (\S+)",
    rf"""{_PHRASE}[ \t]*[:=][ \t]+{_NO_SECRET}(?!["'])([^\n]+)""",
    rf"(?<![\w-])--?[\w-]{{0,40}}?{_NAME}[ \t]+(?!-){_NO_SECRET}({_QUOTED}|{_WORD})",
    rf"(?:{_PHRASE}|(?i:token|api.key|login))(?: is| was)? {_NO_SECRET}"
    rf"({_QUOTED}|\w*\d{_WORD}|[A-Za-z]+\d)",
    r"(?<![\w-])(?:-u|--user)[ =][^\s:]+:(\S+)",
    r"\b(?:sshpass|mysql\w*|login)\b[^\n]{0,200}? -p ?(\S+)",
)
_HOMES = (
    r"(?:/[\w.-]{1,40}){0,4}/(?:home\d?|homes|Users)/[^\s/\"':,)]+|(?<![\w.])/root(?![\w.-])",
    r"(?i)[A-Z]:\\+Users\\+[^\\\n\"']+",
)


def mask(text: str) -> str:
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for home in {str(Path.home()), str(Path.home().resolve())} - {"/"}:
        text = re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w-])", "~", text)
    for pattern in _HOMES:
        text = re.sub(pattern, "~", text)
    pieces, done = list[str](), 0
    for start, end in sorted({*_by_context(text), *_by_scanner(text), *random_spans(text)}):
        if start > done or not pieces:
            pieces += text[done:start], HIDDEN
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def has_secret_name(name: str) -> bool:
    return bool(re.search(rf"{_NAME}|(?i:(^|_)(token|secret|password|key)_)", name))


def _known_secrets() -> list[str]:
    secrets = [
        value
        for name, value in os.environ.items()
        if has_secret_name(name) and name not in ("PWD", "OLDPWD")
    ]
    with contextlib.suppress(BadSetting):
        secrets.append(find_token())
    return [secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS]


def _by_context(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _BY_CONTEXT:
        yield from (found.span(1) for found in re.finditer(pattern, text, re.MULTILINE))


@functools.cache
def _scanners_rules() -> list[re.Pattern[str]]:
    """Only its patterns are used, so nothing is checked online. Importing it takes a moment."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    # An address is no key, and the passwords of URLs are masked above, without their hosts.
    left_out = ("IPPublicDetector", "BasicAuthDetector")
    kinds: Iterable[type] = get_mapping_from_secret_type_to_class().values()
    return [
        rule
        for kind in kinds
        if kind.__name__ not in left_out
        for rule in getattr(kind, "denylist", ())
    ]


def _by_scanner(text: str) -> Iterator[tuple[int, int]]:
    for rule in _scanners_rules():
        yield from (found.span() for found in rule.finditer(text))
