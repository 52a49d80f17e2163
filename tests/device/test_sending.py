"""A tensor that is sent to another process arrives, or whoever waits for it gets our error."""

import sys

import pytest

import rig

PROGRAM = """
import concurrent.futures, torch, rgpu, outboard
import torch.multiprocessing as mp

def make():
    return torch.arange(3).to("rgpu")[1:]

def put(queue):
    queue.put({"weights": [torch.nn.Parameter(make().float())]})

def receive(queue):
    put(queue)
    return queue.get()

def through_pipe():
    reader, writer = spawn.Pipe()
    writer.send(make())
    return reader.recv()

if __name__ == "__main__":
    spawn = mp.get_context("spawn")
    with spawn.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1, spawn) as executor:
        for way in (
            lambda: receive(spawn.Queue()),
            lambda: receive(spawn.SimpleQueue()),
            through_pipe,
            lambda: spawn.Process(target=print, args=(make(),)).start(),
            lambda: pool.apply(len, (make(),)),
            lambda: executor.submit(len, make()).result(),
            lambda: pool.apply(make),
            lambda: executor.submit(make).result(),
        ):
            try:
                arrived = way()
                print(arrived.device.type, arrived.tolist())
            except outboard.OutboardError as error:
                print("refused" if ".cpu()" in str(error) else error)
"""


@pytest.mark.slow
def test_no_way_of_sending_leaves_anyone_waiting(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = rig.run([sys.executable, tmp_path / "program.py"], patience=rig.PATIENCE)
    assert rig.output_of(done).splitlines() == ["refused"] * 6 + ["rgpu [1, 2]"] * 2
    assert "Traceback" not in done.stderr
