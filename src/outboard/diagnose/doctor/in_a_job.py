"""`outboard doctor --distributed` under a launcher: the ranks meet as a training job's would."""

import os
import socket
import time

from outboard.cluster.launchers import Place
from outboard.diagnose.doctor import nodes, paths, teams
from outboard.diagnose.doctor.checks import Check, failed
from outboard.errors import CannotMeet
from outboard.explain.causes import CAUSES
from outboard.explain.explanations import explain_text
from outboard.schedulers import sites

_MEETING_SECONDS = 60


def check_together(place: Place, seconds: float | None) -> list[Check] | None:
    """Once the ranks have met, only rank 0 gets the checks."""
    from outboard.cluster.rendezvous.gather import gather

    try:
        met = gather(place, sites.find_site(os.environ), None, seconds or _MEETING_SECONDS)
    except CannotMeet as error:
        port = os.environ.get("MASTER_PORT") or f"20000:29999 and {paths.ephemeral_range()}"
        rule = (
            f"If every rank runs, ask the administrator to open TCP {port} of rank 0's host to "
            "the other nodes."
        )
        cause = explain_text(str(error)).cause or "rendezvous-timeout"
        return [failed("rendezvous port", cause, str(error), *CAUSES[cause].remedies[:1], rule)]
    is_first_here = met.store.add(f"node/{socket.gethostname()}", 1) == 1
    team = teams.over_store(
        met.store,
        place.rank,
        place.size,
        is_first_here if place.local_rank is None else place.local_rank == 0,
        f"{met.address}:{met.port}",
    )
    checks = list(nodes.check_nodes(team, seconds)) if team else []
    # The store may end with rank 0, and a launcher ends everyone when one rank fails.
    met.store.add("finished", 1)
    if place.rank != 0:
        return None
    while met.store.add("finished", 0) < place.size:
        time.sleep(0.05)
    return checks
