import hashlib
import os
import re
import sys

import cuda_kit
import rig
from find_shim_names import exports_of
from outboard.shim.build import build
from outboard.shim.calls import LIBRARIES
from outboard.shim.page import page
from outboard.shim.rows import SIZES, Kind
from outboard.shim.server import images

CHECKER = """
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <tuple>
#include <type_traits>
template <class T> constexpr int pointee() {
  using To = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_void_v<To> || !std::is_pointer_v<T>) return 0; else return sizeof(To);
}
template <class F> struct Of;
template <class R, class... A> struct Of<R (*)(A...)> {
  static constexpr int count = sizeof...(A);
  template <int n> using At = std::tuple_element_t<n, std::tuple<A...>>;
};
"""
# These are declared only for nvcc, whose programs test them, or in another wheel's header.
UNDECLARED = re.compile("__cuda|.*Profiler")
FUZZ = """
import pathlib, struct, sys
from hypothesis import given, settings, strategies as st
from outboard.errors import ProtocolError
from outboard.shim.calls import FORWARDED
from outboard.shim.server import blas_lt, images, launches, libraries, modules
from outboard.shim.server import records, requests, session
made, kept = [], images.Images(pathlib.Path(sys.argv[1]), "owner")
def any_function(symbol, count):  # The decoder is under test, so no call may follow a wild address.
    return lambda *arguments: made.append(symbol) or (symbol == "cuFuncGetParamInfo")
for module in (libraries, requests, blas_lt, launches, modules):
    module.function = any_function
word = st.sampled_from([0, 1, 2, 4, 8, 44, 1 << 63, (1 << 63) + 4, 2**64 - 1, 1 << 40])
@st.composite
def record(draw):
    number = draw(st.integers(0, len(FORWARDED)))
    params = FORWARDED[number % len(FORWARDED)].params
    words = [draw(st.just(100 + p.handle if p.c_type == "Id" else p.size) | word) for p in params]
    body = struct.pack(f"<{len(words)}Q", *words)[: draw(st.sampled_from([None, None, -3]))]
    body += draw(st.binary(max_size=64))
    waits, context = draw(st.booleans()), draw(st.sampled_from([0, 0, 2]))
    return records.HEADER.pack(len(body), number, waits, context) + body
@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(record() | st.binary(max_size=20), max_size=5), st.integers(1, 99))
def fuzz(pieces, step):
    unread, own = bytearray(b"".join(pieces)), session.Session(kept)
    own._handles.real = {100 + kind: (kind, 1, 0) for kind in range(20)}
    def read_into(target):
        count = min(step, len(target), len(unread))
        target[:count], unread[:count] = unread[:count], b""
        return count
    try:
        for fields in records.read_records(read_into):
            own.run(*fields)
    except ProtocolError:
        pass
records.MAX_RECORD_BYTES = 1 << 20
fuzz()
print(len(set(made)))
"""


def test_each_row_agrees_with_nvidias_headers(stand_ins, tmp_path):
    lines = [CHECKER]
    for library in LIBRARIES:
        for call in (call for call in library.calls if not UNDECLARED.match(call.symbol)):
            # In C++, a few of cuBLAS's have overloads that take the compute type in an older form.
            real = (
                f"PFN_{call.name}_v{call.since}" if call.since else f"decltype(pick_{call.symbol})"
            )
            lines.append(f"extern decltype(&{call.symbol}) pick_{call.symbol};" * (not call.since))
            of = f"Of<{real}>"
            checks = [f"{of}::count == {len(call.params)}"]
            for at, param in enumerate(call.params):
                checks.append(
                    f"sizeof({of}::At<{at}>) == {SIZES.get(param.c_type, 8)} && "
                    f"!std::is_floating_point_v<{of}::At<{at}>>"
                )
                if param.size and param.kind in (Kind.IN, Kind.OUT, Kind.SCALAR, Kind.RESULT):
                    checks.append(f"(pointee<{of}::At<{at}>>() ?: {param.size}) == {param.size}")
            lines += [f'static_assert({check}, "{call.symbol}");' for check in checks]
    headers = (cuda_kit.KIT / "include/cublas_api.h").read_text()
    (tmp_path / "cublas_api.h").write_text(
        re.sub(
            r"static inline cublasStatus_t (cublasGemm\w*Ex)\(",
            r"static inline cublasStatus_t old_\1(",
            headers,
        )
    )
    for name in ("cublas_v2.h", "cublasLt.h"):
        (tmp_path / name).write_text((cuda_kit.KIT / "include" / name).read_text())
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    cuda_kit.compile_with(
        "c++",
        "-std=gnu++17",
        "-fsyntax-only",
        "-w",
        f"-I{tmp_path}",
        f"-I{cuda_kit.KIT}/include",
        tmp_path / "check.cpp",
    )


def test_no_abi_is_newer_than_the_tables(stand_ins):
    """cuGetProcAddress would give a caller of the newer one a function with other parameters."""
    declared = re.findall(
        r"PFN_(cu\w+?)_v(\d+)\)", (cuda_kit.KIT / "include/cudaTypedefs.h").read_text()
    )
    for name, version in declared:
        ours = [call.since for call in LIBRARIES[0].calls if call.name == name]
        assert not ours or int(version) in ours or int(version) < min(ours), (name, version)


def test_every_symbol_of_nvidias_libraries_is_in_ours(stand_ins):
    """After a new release of theirs, run tests/find_shim_names.py."""
    for library in LIBRARIES[1:]:
        ours, theirs = (folder / library.soname for folder in (build(print), cuda_kit.KIT / "lib"))
        assert not exports_of(theirs) - exports_of(ours)


def test_the_modules_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_KEPT_BYTES", 25)
    kept, some = images.Images(tmp_path, "one"), [bytes([n]) * 10 for n in range(3)]
    digests = [hashlib.sha256(image).digest() for image in some]
    kept.keep(some[0]), kept.keep(some[1])
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert kept.find(digests[0]) and not images.Images(tmp_path, "other").find(digests[0])
    kept.keep(some[2])
    assert list(map(kept.find, digests)) == [some[0], None, some[2]]


def test_any_bytes_are_run_or_refused(tmp_path):
    assert int(rig.output_of(rig.run([sys.executable, "-c", FUZZ, tmp_path])).split()[-1]) > 15


def test_the_list_of_calls_is_what_make_docs_writes():
    assert (rig.ROOT / "docs/shim-calls.md").read_text() == page()
