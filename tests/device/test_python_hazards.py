"""Ctrl-C, threads, forks and the end of the program."""

import concurrent.futures
import os
import signal
import threading
import time

import pytest
import torch

import late
import rgpu
import rig
from proxy import Proxy

FAILS_LATE = (
    f"import sys; sys.path.append({str(rig.ROOT / 'tests')!r}); "
    "import torch, rgpu, late; late.fail(torch.ones(2, device='rgpu'))"
)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.3)  # The proxy holds the transfer meanwhile.


def test_ctrl_c_in_an_upload_leaves_no_half_written_value(proxy):
    kept, target = torch.ones(2, device="rgpu"), torch.zeros(50 << 20, device="rgpu")
    data = torch.ones(target.shape)
    proxy.after("up", 20 << 20, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        target.copy_(data)
    assert rig.holds(kept, [1, 1])
    with pytest.raises(rgpu.RemoteError, match="interrupted halfway"):
        target[0].item()
    assert rig.holds(target.copy_(data).min(), 1)


def test_ctrl_c_in_a_download_stops_it_and_its_writing(proxy):
    source, target = torch.ones(50 << 20, device="rgpu"), torch.empty(50 << 20)
    proxy.after("down", 20 << 20, press_ctrl_c)
    with rig.counting() as added:
        with pytest.raises(KeyboardInterrupt):
            target.copy_(source)
        target.zero_()
        assert rig.holds(source[-1], 1)
    assert not target.any() and added["bytes_in"] < source.nbytes / 2


@pytest.mark.values
def test_ctrl_c_at_any_moment_leaves_the_session_usable():
    # In a process of its own, because an interrupt could also land in pytest's code.
    source = """
        import random, signal, torch, rgpu
        dice, x, interrupts = random.Random(0), torch.arange(5000).to("rgpu"), 0

        def work():
            size = dice.randrange(1, 5000)
            part = (x[:size] * 2).cumsum(0)
            assert part[part >= 0].cpu()[-1] == size * (size - 1)

        work()  # The next test covers the imports that this sets off.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 4e-3))
                for _ in range(100):
                    work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        work()
        print(interrupts)
    """
    assert int(rig.output_of(rig.python(source))) > 250


@pytest.mark.values
def test_ctrl_c_waits_for_the_imports_that_the_first_operation_sets_off():
    source = """
        import signal, sys, torch, rgpu
        x = torch.arange(3).to("rgpu")

        def press_in_import(event, arguments):
            if event == "import" and arguments[0] == "sympy.plotting":
                signal.raise_signal(signal.SIGINT)

        sys.addaudithook(press_in_import)
        try:
            x.flip(0)
        except KeyboardInterrupt:
            print("sympy" in sys.modules, x.flip(0).tolist())
    """
    assert rig.output_of(rig.python(source)) == "True [2, 1, 0]"


@pytest.mark.values
def test_several_threads_use_the_device_at_once(proxy):
    shared, start = torch.zeros(1, device="rgpu"), threading.Barrier(4)

    def work(number):
        start.wait()
        generator = torch.Generator("rgpu")
        for size in range(1, 60):
            w = torch.full((size,), float(number), device="rgpu", requires_grad=True)
            (w * w).sum().backward()
            assert w.grad[w.grad >= 0].tolist() == [2 * number] * size
            assert (torch.full((30_000,), number).to("rgpu") == number).all()
            generator.set_state(torch.rgpu.get_rng_state())
            torch.rgpu.manual_seed(size)
            shared.add_(1)

    proxy.after("up", 20 << 20, proxy.cut)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rig.holds(shared, [4 * 59]) and proxy.traps_sprung == 1


@pytest.mark.values
def test_a_forked_child_has_its_own_session_and_not_its_parents_tensors():
    source = """
        import os, sys, torch, rgpu
        def in_child(job):
            if os.fork() == 0:
                try:
                    print(job())
                except rgpu.SessionLost as error:
                    print(error)
                sys.exit()
            assert os.wait()[1] == 0
        for _ in range(2):
            in_child(lambda: torch.rand(2, device="rgpu").tolist())
        x = torch.ones(2, device="rgpu")
        in_child(lambda: x + 1)
        in_child(lambda: torch.ones(3, device="rgpu").sum().item())
        print(x.tolist())
    """
    first, second, refusal, *rest = rig.output_of(rig.python(source)).splitlines()
    assert first != second and "forked from" in refusal and rest == ["3.0", "[1.0, 1.0]"]


@pytest.mark.slow
def test_a_multiprocessing_worker_ends_its_session_and_reports_its_failure():
    source = f"""
        import multiprocessing, rgpu
        for job in ("import torch; torch.ones(1, device='rgpu')", {FAILS_LATE!r}):
            worker = multiprocessing.get_context("fork").Process(target=exec, args=(job,))
            worker.start()
            worker.join()
            print(worker.exitcode)
    """
    with rig.serving() as server:
        assert rig.output_of(rig.python(source, RGPU_OPSERVER=server.address)) == "0\n1"
        rig.wait_until(lambda: not server.sessions())


@pytest.mark.parametrize(("ending", "code"), [("", 1), ("; raise SystemExit(3)", 3)])
def test_an_error_that_nobody_read_is_printed_and_fails_the_program(ending, code):
    done = rig.python(f"{FAILS_LATE}; print('done'){ending}")
    assert (done.returncode, done.stdout) == (code, "done\n")
    assert "late::fail at <string>:1 failed" in done.stderr


@pytest.mark.values
def test_exit_handlers_can_use_the_device():
    source = """
        import atexit
        atexit.register(lambda: print(x.add_(1).item()))
        import torch, rgpu
        x = torch.ones(1, device="rgpu")
    """
    done = rig.python(source)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2.0\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("silence", 0), ("outage", 0), ("crash", 1)])
@pytest.mark.parametrize("refuses_threads", [False, True])
def test_work_that_is_not_confirmed_at_exit_is_named(fault, code, refuses_threads):
    source = f"""
        import threading, torch, rgpu

        def refuse(thread):  # As Python 3.12 does once the program is exiting.
            raise RuntimeError("can't create new thread at interpreter shutdown")

        x = torch.ones(1, device="rgpu")
        if {refuses_threads}:
            threading.Thread.start = refuse
        print(x.item()); input(); x += 1
    """
    with (
        rig.serving() as server,
        Proxy(server.port) as proxy,
        rig.running(source, RGPU_OPSERVER=proxy.address) as client,
    ):
        [session] = server.sessions()
        if fault == "silence":
            proxy.go_silent()
        elif fault == "outage":
            proxy.server_port = None
            proxy.cut()
        else:
            session.send_signal(signal.SIGSEGV)
            rig.wait_until(lambda: rig.is_gone(session))
        said = client.communicate("\n", timeout=30)[1]  # Reconnecting would go on for 60 s.
        assert client.returncode == code
        assert ("crashed" if fault == "crash" else "may not have run") in said
        if fault == "silence":
            rig.wait_until(lambda: rig.is_gone(session))


def test_blocking_mode_raises_at_the_call(server, connect):
    connect(server.address, RGPU_BLOCKING=1)
    x = torch.zeros(2, device="rgpu")
    with pytest.raises(rgpu.RemoteError, match="late::fail"):
        late.fail(x)
    assert rig.holds(x, [0, 0])
