"""Random programs of views, writes, frees, reads, cuts and parking agree with the CPU."""

import contextlib

import psutil
import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rig
from outboard.device.api.lazy_numbers import lazy_number
from outboard.device.core import core

VIEWS = [
    *(torch.t, torch.flatten, torch.detach, torch.clone, torch.Tensor.contiguous),
    *(lambda x: x[1:], lambda x: x[..., ::2], lambda x: x[..., :-1], lambda x: x.flip(0)),
    *(lambda x: x[x % 2 == 0], lambda x: torch.cat([x, x])[:6], lambda x: x.cumsum(0)),
    *(lambda x: x.data, lambda x: (x > 1).long(), lambda x: x * 2 - 1, lambda x: x.sum(0, True)),
]
UPDATES = [
    *(lambda x, n: x.add_(n), lambda x, n: x.mul_(n), lambda x, n: x.fill_(n)),
    *(lambda x, n: x.data.sub_(n), lambda x, n: x[:1].data.fill_(n)),
    lambda x, n: x.masked_fill_(x > n, 0),
    lambda x, n: x.copy_(torch.arange(x.numel()).view(x.shape) + n),
    lambda x, n: torch.add(x.flip(0), n, out=x),
    lambda x, n: torch._foreach_sub_([x], n),
]


def park_newest(server):
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):  # It may be parked already.
        max(server.sessions(), key=psutil.Process.create_time).terminate()


@pytest.mark.values
@pytest.mark.parametrize("is_on", [0, 1], ids=["nothing kept or packed", "kept and packed"])
def test_random_programs_agree_with_the_cpu(proxy, server, connect, is_on):
    connect(proxy.address, RGPU_KEEP_VALUES=is_on, RGPU_COMPRESS=is_on, RGPU_LAZY_READS=is_on)

    restored = server.log().count(" restored")

    class Program(RuleBasedStateMachine):
        """Each value is a pair: the tensor on the CPU, and on the device. Integers stay exact."""

        pairs = Bundle("pairs")

        def __init__(self):
            super().__init__()
            self.live, self.later, self.may_park = {}, [], True

        def keep(self, pair):
            name = object()
            self.live[name] = pair
            return name

        @rule(target=pairs, rows=st.integers(0, 5), columns=st.sampled_from([1, 4, 3000]))
        def upload(self, rows, columns):
            x = torch.arange(rows * columns).view(rows, columns)
            return self.keep((x, x.to("rgpu")))

        @rule(target=pairs, name=pairs, view=st.sampled_from(VIEWS))
        def derive(self, name, view):
            return self.keep(tuple(map(view, self.live[name])))

        @rule(name=pairs, update=st.sampled_from(UPDATES), number=st.integers(-3, 3))
        def write(self, name, update, number):
            for tensor in self.live[name]:
                update(tensor, number)

        @rule(name=pairs, other=pairs)
        def mix(self, name, other):
            for tensor, source in zip(self.live[name], self.live[other], strict=True):
                tensor += source.sum()

        @rule(name=consumes(pairs))
        def free(self, name):
            del self.live[name]

        @rule(name=pairs)
        def read(self, name):
            here, there = self.live[name]
            assert torch.equal(there.cpu(), here)

        @rule(name=pairs)
        def read_later(self, name):
            here, there = self.live[name]
            self.later.append((here.clone(), there.to("cpu", non_blocking=True)))
            if fetch := core.fetch(there.sum()):
                self.later.append((here.sum(), lazy_number(fetch, is_float=False) + 0))

        @rule(way=st.sampled_from(["up", "down"]), size_bytes=st.integers(0, 400))
        def cut(self, way, size_bytes):
            proxy.after(way, size_bytes, proxy.cut)

        @precondition(lambda self: self.may_park)
        @rule(way=st.sampled_from(["up", "down"]), size_bytes=st.integers(0, 400))
        def park(self, way, size_bytes):
            self.may_park = rig.IS_FULL
            proxy.after(way, size_bytes, lambda: park_newest(server))

        def teardown(self):
            for name in self.live:
                self.read(name)
            torch.rgpu.synchronize()
            for here, later in self.later:
                assert (here == later).all()

    # Timing and the version of Hypothesis decide how many programs are cut or parked.
    for batch in range(1, 41):
        run_state_machine_as_test(
            seed(batch)(Program), settings=settings(max_examples=20, stateful_step_count=40)
        )
        restores = server.log().count(" restored") - restored
        if batch >= 4 and proxy.traps_sprung > 25 and restores > 10:
            return
    pytest.fail(f"Too few faults were tried: {proxy.traps_sprung} traps, {restores} restores.")
