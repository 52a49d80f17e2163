"""The host's state in Prometheus's text format."""

import collections

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from outboard.leases.protocol import Snapshot

_OF_GPUS = {
    "utilization": ("utilization_percent", "How busy the GPU is"),
    "total_bytes": ("memory_total_bytes", "Its memory"),
    "free_bytes": ("memory_free_bytes", "Its free memory"),
    "temperature_celsius": ("temperature_celsius", "Its temperature"),
    "power_watts": ("power_watts", "The power that it draws"),
}


def text_of(seen: Snapshot) -> str:
    """A reading that is unknown is left out."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"outboard_{name}", f"{meaning}.", labels, registry=registry)

    labels = ("gpu", "uuid", "name")
    readings = {key: gauge(f"gpu_{n}", about, *labels) for key, (n, about) in _OF_GPUS.items()}
    states = gauge("gpu_state", "1 for the state that it is in", *labels, "state")
    faults = gauge("gpu_faulty", "1 if it has a fault", *labels)
    for gpu in seen.gpus:
        which = str(gpu.index), gpu.uuid or "", gpu.name or ""
        states.labels(*which, gpu.state).set(1)
        faults.labels(*which).set(gpu.fault is not None)
        for key, reading in readings.items():
            if (value := getattr(gpu, key)) is not None:
                reading.labels(*which).set(value)
    held = gauge("user_gpus", "The GPUs that a user holds, with shares as fractions", "user")
    for lease in seen.leases:
        held.labels(lease.user).inc(lease.share or lease.count)
    counts = gauge("leases", "Leases, and requests that wait", "user", "state")
    every = collections.Counter((each.user, each.state) for each in seen.leases + seen.queue)
    for kind, count in every.items():
        counts.labels(*kind).set(count)
    gauge("queue_length", "Requests that wait").set(len(seen.queue))
    gauge("alerts", "Alerts of `outboard host status`").set(len(seen.alerts))
    return generate_latest(registry).decode()
