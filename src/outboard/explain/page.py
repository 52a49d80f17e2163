"""Print docs/troubleshooting.md, from the causes."""

from outboard.explain.advice import ADVICE
from outboard.explain.causes import GROUPS
from outboard.explain.causes.base import Cause

_SHOWN_SIGNS = 3
_RETRY = {"yes": "can help", "no": "does not help", "node": "helps only on another machine"}
_START = """# Troubleshooting

Let `outboard explain job.log` find the cause, or search this page for your message. In a message,
`#` is a number, `…` is other words, and `(a|b)` is either.
Under a cause's remedies are those for particular cases, which `explain` gives first when the log
shows one. [Diagnosis](diagnosis.md) has the commands.

`make docs` writes this page from `causes` and `advice` in `src/outboard/explain`.
"""


def _section(cause: Cause) -> str:
    signs = [sign if isinstance(sign, str) else sign.words for sign in cause.signs[:_SHOWN_SIGNS]]
    shown = f"\n\nIt shows as {', or '.join(f'`{words}`' for words in signs)}." if signs else ""
    steps = "".join(f"{number}. {step}\n" for number, step in enumerate(cause.remedies, 1))
    kind = f"Fault: {cause.fault}. Another GPU {_RETRY[cause.retry]}."
    return f"\n### {cause.id}\n\n{cause.summary} {kind}{shown}\n\n{steps}{_cases(cause)}"


def _cases(cause: Cause) -> str:
    cases = "".join(
        f"- **{advice.case}:** {' '.join(advice.remedies).replace('{number}', 'N')}\n"
        for advice in ADVICE
        if advice.cause == cause.id
    )
    return cases and f"\n{cases}"


def page() -> str:
    groups = (
        f"\n## {title}\n" + "".join(map(_section, causes)) for title, causes in GROUPS.items()
    )
    return _START + "".join(groups)


if __name__ == "__main__":
    print(page(), end="")
