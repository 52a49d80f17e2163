"""What each of the schedulers' reasons for waiting means."""

import re

_SMALLER = "Ask for less time or fewer nodes: a small, short job fits into gaps between others."
_RESUBMIT = "Cancel it, and submit it again within the limits. `outboard job check` shows them."
_WAIT_FOR_OWN = "The job starts when some of those jobs end. Cancel any that you no longer need."
# The first pattern that the scheduler's reason has: what it means, and what would help.
_REASONS = (
    (
        r"Can Never Run|BadConstraints|PartitionConfig|Partition(Node|Time)Limit|PerJob"
        r"|Max\w*PerNode|WallDuration|QOSMin|Invalid(Account|QOS)|NotAllowed",
        "It can never start as it is: it asks for something that the queue does not allow or have.",
        _RESUBMIT,
    ),
    (
        r"DependencyNeverSatisfied",
        "It can never start: a job that it depends on has failed.",
        "Cancel it, and submit it again once that job has succeeded.",
    ),
    (
        r"(?i)depend",
        "It waits for another job that it depends on.",
        "Let that job end, or submit this one without the dependency.",
    ),
    (r"JobHeldUser", "You have put it on hold.", "Release it: `scontrol release {id}`."),
    (
        r"JobHeldAdmin|requeued held|too many failed attempts",
        "It is on hold, by an administrator or after failing to start.",
        "Ask the site's support.",
    ),
    (
        r"(?i)^held|job held",
        "It is on hold.",
        "Release it with `qrls {id}`. If that is refused, ask the site's support.",
    ),
    (
        r"BeginTime|^waiting$",
        "It was told not to start before a set time.",
        "Submit it again without that time.",
    ),
    (
        r"Run(Minutes|Mins)",
        "The time that your group's running jobs still have, with this one's, is over a limit.",
        "It starts as those jobs run down. Asking for less time starts it sooner.",
    ),
    (
        r"(Assoc|QOS)\w*(Minutes|Mins|GrpWall)|QOSUsageThreshold"
        r"|(?i:insufficient (funds|allocation|balance))",
        "Your account has too few hours left for it.",
        "Ask for less time, or for more hours on the account.",
    ),
    (
        r"^Assoc|^QOS|Max\w+PerAccount|ArrayTaskLimit|(?i:reached .*limit|limit .*reached"
        r"|would exceed|max_run)",
        "You, or your group, already run as much as a limit allows.",
        _WAIT_FOR_OWN,
    ),
    (
        r"(?i)conflict with reservation or top job",
        "It would delay a job of higher priority, or a reservation, that is planned on its nodes.",
        _SMALLER,
    ),
    (
        r"(?i)maintenance|reservation|dedicated time",
        "Its nodes are reserved, often for maintenance, before it could end.",
        "Ask for a time that ends before the reservation starts.",
    ),
    (
        r"ReqNodeNotAvail|Nodes required|NodeDown|Partition(Down|Inactive)|(?i:queue not started"
        r"|offline)",
        "Nodes that it needs are down, drained or reserved.",
        "Name no particular nodes, ask for less time, or use another queue.",
    ),
    (
        r"Priority|(?i:top job|starving|strict (fifo|ordering))",
        "Jobs of higher priority are ahead of it.",
        _SMALLER,
    ),
    (
        r"Resources|Licenses|(?i:insufficient amount|not enough (free|total)"
        r"|no available resources|placement set)",
        "It waits for enough nodes or GPUs to come free.",
        _SMALLER,
    ),
    (r"^(None)?$", "The scheduler has not looked at it yet.", "Ask again in a minute."),
)


def meaning_of(reason: str, job: str) -> tuple[str, str | None]:
    """Return it with what would help."""
    for pattern, meaning, remedy in _REASONS:
        if re.search(pattern, reason):
            return meaning, remedy.format(id=job)
    return f"The scheduler says: {reason}.", None
