"""A signal handler or another thread finds a tensor before or after a call, never between."""

import contextlib
import signal
import threading

import pytest
import torch

import rig

ELEMENTS = 24 << 20  # Three times what the client may queue at once.
pytestmark = pytest.mark.values


@contextlib.contextmanager
def by_a_handler(action):
    def handle(*_):
        action()
        signal.setitimer(signal.ITIMER_REAL, 0.003)

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.003)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def by_a_thread(action):
    is_done = threading.Event()

    def repeat():
        while not is_done.wait(0.003):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


meanwhile = pytest.mark.parametrize("meanwhile", [by_a_handler, by_a_thread])


@meanwhile
def test_an_upload_is_seen_whole_or_not_at_all(meanwhile):
    x, seen = torch.zeros(ELEMENTS, device="rgpu"), []
    ends = x[:: ELEMENTS - 1]
    with meanwhile(lambda: seen.append(ends.tolist())):
        for value in range(1, 4):
            x.copy_(torch.full((ELEMENTS,), float(value)))
    assert seen and all(first == last for first, last in seen)
    assert [value.item() for value in x.aminmax()] == [3, 3]


@meanwhile
def test_a_download_has_the_values_of_one_moment(meanwhile):
    x = torch.zeros(ELEMENTS, device="rgpu")
    ends = x[:: ELEMENTS - 1]
    with meanwhile(lambda: ends.add_(1)):
        seen = [x.cpu()[:: ELEMENTS - 1].tolist() for _ in range(3)]
    assert all(first == last for first, last in seen) and seen[-1][0] > 0


@meanwhile
def test_calls_that_wait_for_their_shapes_can_nest(meanwhile):
    x, square, seen = torch.arange(6).to("rgpu"), torch.ones(600, 600, device="rgpu"), []
    with meanwhile(lambda: seen.append(x[x > 3].tolist())):
        for _ in range(30):
            square @ square
            assert x[x < 3].tolist() == [0, 1, 2]
    assert seen and all(each == [4, 5] for each in seen)


@pytest.mark.slow
def test_a_handler_can_save_in_the_middle_of_an_upload_and_exit(tmp_path):
    source = f"""
        import signal, sys, torch, rgpu
        x, ones = torch.zeros({ELEMENTS}, device="rgpu"), torch.ones({ELEMENTS})
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(torch.save(x, sys.argv[1])))
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        while True:
            x.copy_(ones)
    """
    rig.output_of(rig.python(source, tmp_path / "last.pt"))
    assert torch.load(tmp_path / "last.pt", map_location="cpu").unique().numel() == 1
