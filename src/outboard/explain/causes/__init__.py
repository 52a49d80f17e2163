"""Every cause, as data. `make docs` writes docs/troubleshooting.md from it."""

from outboard.explain.causes import (
    code,
    distributed,
    hardware,
    install,
    limits,
    packages,
    remote,
    scheduler,
    slow,
)

GROUPS = {
    "Memory and limits": limits.CAUSES,
    "Code on one GPU": code.CAUSES,
    "Install, driver and container": install.CAUSES,
    "Packages and builds": packages.CAUSES,
    "Hardware": hardware.CAUSES,
    "Distributed": distributed.CAUSES,
    "Scheduler": scheduler.CAUSES,
    "Remote GPU": remote.CAUSES,
    "Slow, not failed": slow.CAUSES,
}
CAUSES = {cause.id: cause for group in GROUPS.values() for cause in group}
