"""What a check of a job script finds. These are public as JSON."""

import msgspec


class Finding(msgspec.Struct, frozen=True):
    id: str
    line: int | None
    problem: str
    remedy: str


class Mistake(Finding, frozen=True):
    """The job cannot do what its script asks."""


class Note(Finding, frozen=True):
    """It may be wrong, or it may work by something that the script does not show."""


class Review(msgspec.Struct, frozen=True):
    mistakes: list[Mistake]
    notes: list[Note]
