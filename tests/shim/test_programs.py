import json
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

import cuda_kit
import indexes
import released
import rig
import sshd
from cuda_kit import under_shim
from impostors import echo_the_proof, impostor
from outboard.shim import selftest
from outboard.shim.calls import TABLE_HASH
from outboard.wire import proof

PROGRAMS = cuda_kit.SOURCES / "programs"
SHARED = ("-cudart", "shared", "-lcublas", "-lcublasLt")
LIST_GPUS = """
import ctypes, os, sys
os.environ.update(("CUDA_VISIBLE_DEVICES", mask) for mask in sys.argv[1:])
cuda, count, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(99)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for device in range(count.value):
    cuda.cuDeviceGetName(name, 99, device)
    print(name.value.decode().removeprefix("Fake "), end="")
"""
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
LOADING = """
import ctypes, sys
cuda, made = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_void_p())
image = open(sys.argv[1], "rb").read() + b" " * (1 << 20)
for device in (0, 1):
    assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(made, 0, device)
    assert not cuda.cuModuleLoadData(made, image)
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
        "graphs",
        "graphs_with_copies",
        "spoiled_captures",
        "fills",
        "peers",
        "pools",
        "synchronizing",
        "polling",
        "special_launches",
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


def test_a_static_runtime_is_named(fake, tmp_path):
    (tmp_path / "app.cu").write_text(
        "__global__ void k() {}\nint main() { k<<<1, 1>>>(); return !!cudaDeviceSynchronize(); }"
    )
    check = [*rig.OUTBOARD, "shim", "check", "--server", fake.address, "--"]
    done = rig.run([*check, cuda_kit.nvcc(tmp_path / "app", tmp_path / "app.cu")])
    assert (
        "app has the CUDA runtime linked in statically" in done.stderr
        and "nvcc -cudart shared" in done.stdout
    )


def test_a_library_is_the_shims_by_any_path_unless_it_is_of_another_cuda(fake, tmp_path):
    check = [*rig.OUTBOARD, "shim", "check", "--server", fake.address, "--", sys.executable, "-c"]
    for name in ("libcudart.so.13.0.96", "libcudart.so.12"):
        shutil.copy(cuda_kit.KIT / "lib/libcudart.so.13", tmp_path / name)
    (tmp_path / "libcudart.so").symlink_to("libcudart.so.12")
    paths = [f"{cuda_kit.KIT}/lib/libcublasLt.so.13", f"{tmp_path}/libcudart.so.13.0.96"]
    done = rig.run([*check, f"import ctypes; [ctypes.CDLL(path).ob_enter for path in {paths}]"])
    assert [line.split()[0] for line in rig.output_of(done).splitlines()] == ["shim", "shim", "The"]
    done = rig.run([*check, f"import ctypes; ctypes.CDLL('{tmp_path}/libcudart.so')"])
    assert done.returncode == 1 and "libcudart.so.12 is of another CUDA" in done.stdout


def test_a_program_loads_whatever_it_imports_and_check_lists_what_is_not_served(fake, tmp_path):
    def checked(*unused):
        calls = "".join(f"{name}();" for name in unused)
        main = f"int main(int n) {{ if (n > 1) {{ {calls} }} cudaGLGetDevices(); cublasSdot(); }}"
        (tmp_path / "app.c").write_text(main)
        (tmp_path / "later.c").write_text("void cudaFromTheFuture() {} void cufftExecC2C() {}")
        cuda_kit.compile_with("cc", "-shared", "-o", tmp_path / "libcufft.so", tmp_path / "later.c")
        libraries = [cuda_kit.KIT / f"lib/lib{name}.so.13" for name in ("cudart", "cublas")]
        linking = [*libraries, tmp_path / "libcufft.so", "-Wl,-z,now,--allow-shlib-undefined"]
        cuda_kit.compile_with(
            "cc", "-std=gnu89", "-w", "-o", tmp_path / "app", tmp_path / "app.c", *linking
        )
        done = rig.run(
            [
                *rig.OUTBOARD,
                "shim",
                "check",
                "--json",
                "--server",
                fake.address,
                "--",
                tmp_path / "app",
            ]
        )
        return json.loads(done.stdout), done.stderr

    found, said = checked("cudaCreateChannelDesc", "cudaFromTheFuture", "cufftExecC2C")
    assert found["missing_calls"] == [
        "cublasSdot",
        "cudaFromTheFuture",
        "cudaGLGetDevices",
        "cufftExecC2C",
    ]
    # The first returns an error. The second returns its result, and so ends the program.
    assert re.findall(r"(\w+) is not implemented", said) == ["cudaGLGetDevices", "cublasSdot"]
    assert found["exit_code"] == 1


@pytest.mark.slow
def test_a_tensor_map_is_the_drivers_own(fake, cases):
    rig.output_of(rig.run(under_shim(fake, cases, "tensor_maps")))


@pytest.mark.slow
def test_a_module_travels_once_for_all_gpus_and_runs(stand_ins, tmp_path):
    cuda_kit.nvcc(tmp_path / "k.ptx", PROGRAMS / "kernels.cu", "-ptx")
    with cuda_kit.serving(stand_ins) as server:

        def megabytes_sent():
            command = under_shim(server, sys.executable, "-c", LOADING, tmp_path / "k.ptx")
            rig.output_of(done := rig.run(command, OUTBOARD_STATS=1))
            return cuda_kit.stats_of(done)[1] >> 20

        assert [megabytes_sent(), megabytes_sent()] == [1, 0]
        [kept] = server.cache.glob("**/modules/*")
        assert kept.stat().st_mode & 0o077 == 0
        kept.write_bytes(kept.read_bytes()[:-9])
        assert [megabytes_sent(), megabytes_sent()] == [1, 0]


def test_an_old_driver_is_named_to_the_runtime_and_serves_the_drivers_calls(stand_ins, cases):
    with cuda_kit.serving(stand_ins, FAKE_CUDA_VERSION=12080) as server:
        done = rig.run(under_shim(server, cases, "kernels"))
        assert done.returncode == 1 and "which need 580 or later" in done.stderr
        done = rig.run([*rig.OUTBOARD, "shim", "check", "--server", server.address])
        assert done.stdout.count("passed") == 2 and "which need 580 or later" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offered", "expected"),
    [
        (None, {"1": "1", "1, 0": "10", "0,7,1": "0", "": "01", "0,0": "01", "2": "01"}),
        ("GPU-1", {"0": "1", "1": "1", "GPU-0": "1"}),
    ],
)
def test_a_programs_own_mask_picks_among_the_servers_gpus(stand_ins, offered, expected):
    with cuda_kit.serving(stand_ins, CUDA_VISIBLE_DEVICES=offered) as server:
        for mask, gpus in expected.items():
            done = rig.run(under_shim(server, sys.executable, "-c", LIST_GPUS, mask))
            is_void = mask in ("", "0,0", "2", "GPU-0") or (offered, mask) == ("GPU-1", "1")
            assert (done.stdout, "is ignored" in done.stderr) == (gpus, is_void), done.stderr


def test_an_inherited_mask_is_not_about_the_servers_gpus(fake):
    command = under_shim(fake, sys.executable, "-c", LIST_GPUS)
    assert rig.output_of(rig.run(command, CUDA_VISIBLE_DEVICES="1")) == "01"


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


@pytest.mark.slow
def test_a_host_gets_cublas_and_no_torch_and_only_if_its_driver_will_do(stand_ins, tmp_path):
    """Its Python has what outboard needs but torch, and the mirror only a cuBLAS."""
    if rig.has_gpu():
        pytest.skip("the stand-ins cannot hide a real driver")
    venv.create(tmp_path / "python", symlinks=True)
    [packages] = tmp_path.glob("python/lib/*/site-packages")
    for path in cuda_kit.KIT.parent.parent.iterdir():
        if not re.match(r"torch|nvidia$|nvidia_cu|outboard|.*\.pth$", path.name):
            (packages / path.name).symlink_to(path)
    indexes.wheel(tmp_path / "mirror", "nvidia_cublas", "13.9")
    with zipfile.ZipFile(next(tmp_path.glob("mirror/*")), "a") as wheel:
        for name in ("libcublas.so.13", "libcublasLt.so.13"):
            wheel.write(stand_ins / name, f"nvidia/cu13/lib/{name}")
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver/libcuda.so.1").symlink_to(stand_ins / "libcuda.so.1")
    smi = tmp_path / "driver/nvidia-smi"
    (tmp_path / "host").mkdir()
    with sshd.hosting(tmp_path / "host") as host:
        paths = f"export LD_LIBRARY_PATH={smi.parent} PATH={smi.parent}:$PATH"
        host.on_login(indexes.only_from(tmp_path / "mirror") + paths)

        def self_test(driver, capability):
            smi.write_text(
                f"#!/bin/sh\ncase $1 in *driver*) echo {driver};; *) echo {capability};; esac"
            )
            smi.chmod(0o755)
            python = ("--remote-python", tmp_path / "python/bin/python")
            command = host.run_command("--shim", *python, "--", sys.executable, selftest.__file__)
            return rig.run(command, RGPU_TOKEN=None)

        assert (
            "it is 570.86.15, and the shim's CUDA 13 needs 580"
            in self_test("570.86.15", 9.0).stderr
        )
        assert "has compute capability 7.0" in self_test("580.65.06", 7.0).stderr
        assert not list(host.home.rglob("packages"))
        done = self_test("580.65.06", 9.0)
        assert rig.output_of(done).count("passed") == 3 and "torch" not in done.stderr
        assert [path.name[:9] for path in host.home.glob("**/packages/*")] == ["cublas-13"]
        assert [server["torch"] for server in host.status()["servers"]] == [None]
