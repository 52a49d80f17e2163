import subprocess
import sys

import pytest

import cuda_kit
import released
import rig
import sshd
from impostors import echo_the_proof, impostor
from outboard.shim.calls import TABLE_HASH
from outboard.wire import proof

PROGRAMS = cuda_kit.SOURCES / "programs"
SHARED = ("-cudart", "shared", "-lcublas", "-lcublasLt")
BINDINGS = """
import ctypes, mmap, os, sys, numpy as np
from cuda.bindings import driver as d
def ok(result):
    assert result[0] == 0, result
    return result[-1]
libc = ctypes.CDLL(None)  # Take the address at which the stand-in's memory starts.
libc.mmap(ctypes.c_void_p(0x200000000000), 4096, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
assert d.cuDeviceGetCount()[0] == d.CUresult.CUDA_ERROR_NOT_INITIALIZED
ok(d.cuInit(0))
assert d.cuMemAlloc(4)[0] == d.CUresult.CUDA_ERROR_INVALID_CONTEXT
context = ok(d.cuCtxCreate(None, 0, 0))
assert ok(d.cuDriverGetVersion()) <= 13000 and int(ok(d.cuCtxGetCurrent())) == int(context)
x, stream = ok(d.cuMemAlloc(12)), ok(d.cuStreamCreate(1))
assert int(x) >= 0x200000200000 and ok(d.cuStreamGetFlags(stream)) == 1
ok(d.cuMemcpyHtoD(x, np.float32([1, 2, 3]), 12))
ptx, cubin = (open(sys.argv[1] + suffix, "rb").read() for suffix in (".ptx", ".cubin"))
link = ok(d.cuLinkCreate(0, [], []))
kind = d.CUjitInputType.CU_JIT_INPUT_PTX
ok(d.cuLinkAddData(link, kind, ptx + bytes(1), len(ptx) + 1, b"k", 0, [], []))
library = ok(d.cuLibraryLoadData(ptx, [], [], 0, [], [], 0))
images = [ptx, d.cuLinkComplete(link)[1], *[cubin] * (sys.argv[2] == "stand-in")]
functions = [ok(d.cuModuleGetFunction(ok(d.cuModuleLoadData(image)), b"add")) for image in images]
for function in [*functions, ok(d.cuLibraryGetKernel(library, b"add"))]:
    arguments = (x, x, 3), (None, None, ctypes.c_int)
    ok(d.cuLaunchKernel(function, 1, 1, 1, 4, 1, 1, 0, stream, arguments, 0))
result = np.zeros(3, "f")
ok(d.cuMemcpyDtoHAsync(result, x, 12, stream))
assert list(result / 2 ** (len(images) + 1)) == [1, 2, 3]
assert d.cuLibraryGetKernel(library, b"none")[0] == d.CUresult.CUDA_ERROR_NOT_FOUND
log, option = bytearray(99), d.CUjit_option
options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
assert d.cuModuleLoadDataEx(b"nonsense", 2, options, [log, 99])[0] and b"version" in log
assert d.cuGraphCreate(0)[0] == d.CUresult.CUDA_ERROR_NOT_SUPPORTED
ok(d.cuStreamDestroy(stream))
assert d.cuStreamSynchronize(stream)[0] == d.CUresult.CUDA_ERROR_INVALID_HANDLE
if not os.fork():
    os._exit(d.cuCtxSynchronize()[0] == 0)
assert os.wait()[1] == 0
ok(d.cuCtxSynchronize())
ok(d.cuCtxDestroy(context))
"""


@pytest.fixture(scope="module")
def cases(stand_ins, tmp_path_factory):
    return cuda_kit.nvcc(tmp_path_factory.mktemp("cases") / "cases", PROGRAMS / "cases.cu", *SHARED)


@pytest.fixture(scope="module")
def fake(stand_ins):
    with cuda_kit.serving(stand_ins) as server:
        yield server


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def either(request, stand_ins):
    with cuda_kit.serving(stand_ins if request.param == "stand-in" else None) as server:
        server.kind = request.param
        yield server


def under_shim(server, *command):
    return [*rig.OUTBOARD, "run", "--shim", "--server", server.address, "--", *map(str, command)]


@pytest.mark.parametrize(
    "case",
    [
        "kernels",
        "ten_thousand_launches",
        "memory",
        "threads",
        "a_crash_lasts_until_a_reset",
        "properties",
        "blas",
        "blas_lt",
    ],
)
@pytest.mark.slow
def test_a_program_from_nvcc(either, cases, case):
    assert rig.output_of(rig.run(under_shim(either, cases, case))) == (
        "thread 0" if case == "kernels" else ""
    )


@pytest.mark.slow
@pytest.mark.parametrize(("word", "blocks"), [("on", True), (" Yes", True), ("off", False)])
def test_a_switch_means_to_the_shim_what_it_means_to_the_device(fake, cases, word, blocks):
    done = rig.run(under_shim(fake, cases, "ten_thousand_launches"), RGPU_BLOCKING=word)
    assert ("waits() == before + 1" in done.stdout + done.stderr) == blocks
    assert (done.returncode != 0) == blocks


@pytest.mark.slow
def test_separate_compilation_and_a_stream_for_each_thread(either, tmp_path):
    program = cuda_kit.nvcc(
        tmp_path / "rdc", PROGRAMS / "cases.cu", *SHARED, "-rdc=true", "--default-stream=per-thread"
    )
    for case in ("kernels", "threads"):
        rig.output_of(rig.run(under_shim(either, program, case)))


def test_nvidias_python_bindings(either, tmp_path):
    for kind in ("ptx", "cubin"):
        cuda_kit.nvcc(tmp_path / f"k.{kind}", PROGRAMS / "kernels.cu", f"-{kind}")
    done = rig.run(under_shim(either, sys.executable, "-c", BINDINGS, tmp_path / "k", either.kind))
    assert done.returncode == 0 and "cuGraphCreate is not implemented" in done.stderr, done.stderr


def test_the_self_test(either):
    done = rig.run([*rig.OUTBOARD, "shim", "check"], RGPU_SERVER=either.address)
    assert rig.output_of(done).count("passed") == 3


def test_what_is_lacking_is_named_once_and_listed(fake, cases):
    done = rig.run(
        [
            *rig.OUTBOARD,
            "shim",
            "check",
            "--json",
            "--server",
            fake.address,
            "--",
            cases,
            "what_is_lacking",
        ]
    )
    found = released.json_of("shim check", done.stdout)
    assert (done.returncode, found["exit_code"], found["problems"]) == (1, 0, []), done.stderr
    assert found["missing_calls"] == ["cublasSswap_v2", "cudaMallocManaged"] and all(
        each["is_shim"] for each in found["libraries"]
    )
    assert done.stderr.count("cudaMallocManaged is not implemented") == 1
    assert rig.run([*rig.OUTBOARD, "explain"], input=done.stderr).stdout.startswith(
        "rgpu-shim-incomplete"
    )


def test_a_static_runtime_and_a_stock_library_are_named(fake, tmp_path):
    (tmp_path / "app.cu").write_text(
        "__global__ void k() {}\nint main() { k<<<1, 1>>>(); return !!cudaDeviceSynchronize(); }"
    )
    check = [*rig.OUTBOARD, "shim", "check", "--server", fake.address, "--"]
    done = rig.run([*check, cuda_kit.nvcc(tmp_path / "app", tmp_path / "app.cu")])
    assert (
        "app has the CUDA runtime linked in statically" in done.stderr
        and "nvcc -cudart shared" in done.stdout
    )
    done = rig.run(
        [
            *check,
            sys.executable,
            "-c",
            f"import ctypes; ctypes.CDLL('{cuda_kit.KIT}/lib/libcudart.so.13')",
        ]
    )
    assert done.returncode == 1 and "loaded by its absolute path" in done.stdout


def test_a_queued_call_that_fails_is_never_passed_over(fake, cases):
    done = rig.run(under_shim(fake, cases, "a_queued_failure"))
    assert (
        done.returncode == 0
        and "A kernel launch failed on the server with error 701" in done.stderr
    ), done.stderr
    assert "ended with error 700" in done.stderr


@pytest.mark.slow
def test_a_long_kernel_is_waited_for_and_a_dead_or_silent_server_is_not(fake, stand_ins, cases):
    with cuda_kit.serving(stand_ins) as killed, cuda_kit.serving(stand_ins) as frozen:
        programs = [
            subprocess.Popen(under_shim(server, cases, "a_long_kernel"), stdout=-1, text=True)
            for server in (fake, killed, frozen)
        ]
        assert all(program.stdout.readline() for program in programs)
        killed.kill()
        frozen.children()[0].suspend()
        assert [program.communicate(timeout=rig.PATIENCE)[0].strip() for program in programs] == [
            "cudaSuccess",
            *["cudaErrorDevicesUnavailable"] * 2,
        ]


def test_a_wrong_port_or_token_is_named(fake, server, cases):
    assert "uses RGPU_SERVER, port 9713" in rig.run(under_shim(server, cases, "kernels")).stderr
    assert (
        "The token is wrong"
        in rig.run(under_shim(fake, cases, "kernels"), RGPU_TOKEN="other").stderr
    )
    doctor = rig.run([*rig.OUTBOARD, "doctor"], RGPU_OPSERVER=fake.address)
    assert "uses RGPU_OPSERVER, port 9720" in doctor.stdout
    inside = rig.run(under_shim(fake, *rig.OUTBOARD, "shim", "serve", "--port", 0))
    assert inside.returncode == 1 and "is the shim's own" in inside.stderr


def test_a_listener_without_the_token_hears_neither_it_nor_any_call(cases):
    heard = []
    with impostor(echo_the_proof(proof.SHIM, heard)) as address:
        done = rig.run(
            [*rig.OUTBOARD, "run", "--shim", "--server", address, "--", cases, "kernels"]
        )
    assert done.returncode and "could not prove that it has the token" in done.stderr
    assert heard[0][proof.PROOF_BYTES :] == proof.with_length(TABLE_HASH.encode())


def test_a_private_server_and_one_on_a_host(stand_ins, cases, tmp_path):
    local = rig.run(
        [*rig.OUTBOARD, "run", "--shim", "--local", "--", cases, "kernels"],
        LD_LIBRARY_PATH=stand_ins,
    )
    assert rig.output_of(local) == "thread 0"
    with sshd.hosting(tmp_path) as host:
        host.on_login(f"export LD_LIBRARY_PATH={stand_ins}")
        command = host.run_command(
            "--shim", "--device", "cpu", "--remote-python", sys.executable, "--", cases, "kernels"
        )
        assert rig.output_of(rig.run(command, RGPU_TOKEN=None)) == "thread 0"
