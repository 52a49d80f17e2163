"""End the user's own processes on this job's GPUs."""

import contextlib
import os
from collections.abc import Sequence

import psutil

from outboard.gpus import allocation, survey
from outboard.gpus.records import Gpu, Holder, Machine

TERM_SECONDS = 5


def my_holders(machine: Machine) -> tuple[list[tuple[Gpu, Holder]], list[int]]:
    """Return the user's processes in this job, and the ids of the user's other ones."""
    held = [(gpu, holder) for gpu in machine.gpus for holder in gpu.holders]
    mine = [(gpu, holder) for gpu, holder in held if holder.is_mine and holder.kind == "compute"]
    ours = allocation.allocated(machine.gpus, os.environ)
    if allocation.MASK in os.environ and not allocation.job_of(os.environ):
        ours = survey.visible(machine.gpus)
    elsewhere = {h.pid for gpu, h in mine if gpu not in ours or not is_of_this_job(h)}
    return [(gpu, holder) for gpu, holder in mine if holder.pid not in elsewhere], sorted(elsewhere)


def is_of_this_job(holder: Holder) -> bool:
    """Jobs can share a GPU. A process that is in none, like a shell that is in none, fits any."""
    with contextlib.suppress(psutil.Error):
        theirs = allocation.job_of(psutil.Process(holder.pid).environ())
        ours = allocation.job_of(os.environ)
        return all(theirs.get(name, value) == value for name, value in ours.items())
    return True


def still_holding(holders: Sequence[Holder]) -> list[Holder]:
    still = {holder.pid for gpu in survey.read().gpus for holder in gpu.holders}
    return list({holder.pid: holder for holder in holders if holder.pid in still}.values())


def end(holders: Sequence[Holder]) -> list[int]:
    """End those that are still the same process of the user's. Return their ids."""
    processes = []
    for holder in holders:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(holder.pid)  # psutil checks the start time at each signal.
            if process.create_time() == holder.started and process.uids().real == os.getuid():
                process.terminate()
                processes.append(process)
    for process in psutil.wait_procs(processes, TERM_SECONDS)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return [process.pid for process in processes]
