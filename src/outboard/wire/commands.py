"""The two kinds of command. `messages.py` and `caching.py` have the commands themselves."""

from typing import ClassVar

from outboard.wire.plans import Record


class Command(Record, frozen=True):
    """What a client tells a server to do. The server needs a handler for each subclass."""

    activity: ClassVar[str] = "Waiting for work"  # What the user did, for a failure's message.
    # Going on after such a command has failed would give wrong values, with no tensor to poison.
    is_vital: ClassVar[bool] = False


class Request(Command, frozen=True):
    """A command that gets a reply."""
