"""Each rank signs in at the store, and rank 0 judges whether they make one whole job.

Every other rank makes a fixed number of requests, and then looks for the verdict.
"""

import collections
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from outboard.cluster.launchers import log
from outboard.cluster.rendezvous.master import REPORT_SECONDS, pauses
from outboard.errors import CannotMeet
from outboard.units import spans

_CLOSING_SECONDS = 2  # The store may end with rank 0, so the others get time to read bad news.
_BUSY = "Start no more ranks on a node than it has GPUs: `outboard launch` counts them."


class Arrival(msgspec.Struct, frozen=True):
    host: str
    pid: int
    address: str  # This rank's address on the route to rank 0.
    gpu: str | None  # A UUID, if it has chosen one and must not share it.
    backend: str = ""


class Verdict(msgspec.Struct, frozen=True):
    problem: str = ""
    far_address: str = ""  # Of a rank on another node than rank 0's.


@dataclass(frozen=True)
class CheckIn:
    store: Any
    rank: int
    size: int
    where: str
    hosts: Sequence[str]  # From which ranks should come, if that is known.
    seconds: float
    is_elastic: bool = False  # An elastic job's store can hold records from before a resize.

    def run(self, arrival: Arrival) -> Verdict:
        store, record = self.store, msgspec.json.encode(arrival).decode()
        key, agreed = f"rank/{self.rank}", int(store.compare_set("size", "", str(self.size)))
        if agreed != self.size:
            self._fail(
                f"The ranks disagree on the world size: rank {self.rank} has {self.size}, and "
                f"another {agreed}. Unset WORLD_SIZE where it is set by hand."
            )
        if self.is_elastic:
            store.set(key, record)
        elif (
            first := msgspec.json.decode(store.compare_set(key, "", record), type=Arrival)
        ) != arrival:
            self._fail(
                f"Two processes claim rank {self.rank}: {first.pid} on {first.host}, and "
                f"{arrival.pid} on {arrival.host}. "
                "Unset a RANK that is left in your environment, or name the launcher in "
                "OUTBOARD_LAUNCHER."
            )
        store.add("arrived", 1)
        verdict = self._await_verdict()
        store.add("informed", 1)
        if verdict.problem:
            self._fail(verdict.problem)
        return verdict

    def _await_verdict(self) -> Verdict:
        started, reports = time.monotonic(), 1
        for _ in pauses():
            if self.store.check(["verdict"]):
                break
            waited = time.monotonic() - started
            if self.rank == 0 and self.store.add("arrived", 0) >= self.size:
                self._decide(judge(list(self._arrivals().values())))
            elif waited > self.seconds + (_CLOSING_SECONDS if self.rank else 0):
                problem = (
                    f"{self._absent(f' in {self.seconds:g} s')} They were expected at "
                    f"{self.where}.\n"
                )
                self._decide(
                    Verdict(
                        problem
                        + "Read their own output: they may have crashed, or never started. If they "
                        "run, `outboard doctor --distributed` tests the network."
                    )
                )
            elif waited > reports * REPORT_SECONDS and self.rank == 0:
                reports += 1
                log.warning("outboard: %s Still waiting at %s.", self._absent(" yet"), self.where)
        return msgspec.json.decode(self.store.get("verdict"), type=Verdict)

    def _decide(self, verdict: Verdict) -> None:
        self.store.compare_set("verdict", "", msgspec.json.encode(verdict).decode())

    def _fail(self, problem: str) -> None:
        self._decide(Verdict(problem))
        deadline = time.monotonic() + _CLOSING_SECONDS
        while (
            self.rank == 0
            and self.store.add("informed", 0) < self.store.add("arrived", 0)
            and time.monotonic() < deadline
        ):
            time.sleep(0.02)
        raise CannotMeet(problem)

    def _arrivals(self) -> dict[int, Arrival]:
        keys = {rank: f"rank/{rank}" for rank in range(self.size)}
        if not self.store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.store.check([key])}
        records = self.store.multi_get(list(keys.values()))
        return {
            rank: msgspec.json.decode(data, type=Arrival)
            for rank, data in zip(keys, records, strict=True)
        }

    def _absent(self, when: str) -> str:
        came = self._arrivals()
        absent = [rank for rank in range(self.size) if rank not in came]
        heard = {arrival.host.partition(".")[0] for arrival in came.values()}
        silent = [host for host in self.hosts if host.partition(".")[0] not in heard]
        # If none of the scheduler's names is known, they are not host names.
        more = (
            f"; no rank came from {', '.join(silent[:20])}"
            if 0 < len(silent) < len(self.hosts)
            else ""
        )
        return (
            f"Rank{'s' * (len(absent) != 1)} {spans(absent)} of {self.size} did not "
            f"arrive{when}{more}."
        )


def judge(arrivals: Sequence[Arrival]) -> Verdict:
    users: dict[tuple[str, str], int] = {}
    for rank, arrival in enumerate(arrivals):
        if arrival.backend != arrivals[0].backend:
            return Verdict(
                f"The ranks disagree on the backend: rank 0 on {arrivals[0].host} has "
                f"{arrivals[0].backend}, and rank {rank} on {arrival.host} has {arrival.backend}. "
                "A rank takes gloo where it sees no GPU. Check that CUDA_VISIBLE_DEVICES of the "
                "first node is not copied to the others: `outboard launch` sees to that."
            )
        if arrival.gpu and (first := users.setdefault((arrival.host, arrival.gpu), rank)) != rank:
            ranks = collections.Counter(each.host for each in arrivals)[arrival.host]
            gpus = len({each.gpu for each in arrivals if each.host == arrival.host})
            return Verdict(
                f"Ranks {first} and {rank} use the same GPU: {arrival.host} has {ranks} ranks, and "
                f"they see {gpus} GPU(s). {_BUSY}"
            )
    return Verdict(
        far_address=next((a.address for a in arrivals if a.host != arrivals[0].host), "")
    )
