"""The GPUs that a command with no lease must leave alone."""

import os
from collections.abc import Callable

from outboard import settings
from outboard.errors import HostUnavailable, LeaseRefused
from outboard.gpus import allocation
from outboard.leases import client, protocol


def withheld(say: Callable[[str], None] = lambda line: None) -> dict[str, str]:
    """Return why each is, by UUID. Inside a lease or a job, the allocation says it all."""
    has_leases = os.path.lexists(settings.HOST_CONFIG.read()) or client.own_database().exists()
    if not has_leases or allocation.job_of(os.environ):
        return {}
    try:
        seen = client.ask(protocol.Look(is_fresh=True))
    except (HostUnavailable, LeaseRefused) as error:
        say(f"Warning: which GPUs are leased is not known. {error}")
        return {}
    taken = (gpu for gpu in seen.gpus if gpu.state in ("leased", "shared", "drained") or gpu.leases)
    return {gpu.uuid: gpu.reason for gpu in taken if gpu.uuid}
