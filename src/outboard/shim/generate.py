"""Write the C libraries, and the core's side of the table, from the call table."""

import re

from outboard import settings
from outboard.shim.calls import FORWARDED, LIBRARIES, NAMES, TABLE_HASH, Library
from outboard.shim.rows import CUDA_VERSION, HANDLES, Call, Kind, Mode
from outboard.wire.proof import DEVICE, SHIM

_TYPES = """#include <stddef.h>
#include <stdint.h>
typedef uint64_t Id;
typedef uint64_t DevPtr;
typedef void* Ptr;
typedef struct { unsigned x, y, z; } dim3;
typedef struct { size_t width, height, depth; } Extent;
typedef struct { DevPtr address; size_t pitch, width, height; } Pitched;
typedef struct { int x, y, z, w, kind; } Channel;
"""
# The words that programs and `outboard explain` look for. The rest follow from the names.
_WORDS = {
    0: "no error",
    1: "invalid argument",
    9: "invalid configuration argument",
    35: "CUDA driver version is insufficient for CUDA runtime version",
    46: "the remote GPU is unavailable",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    209: "no kernel image is available for execution on the device",
    700: "an illegal memory access was encountered",
    710: "device-side assert triggered",
    801: "operation not supported",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
}


def _declared(call: Call, name: str) -> str:
    return (
        f"{call.returns} {name}({', '.join(f'{p.c_type} {p.name}' for p in call.params) or 'void'})"
    )


def _called(call: Call, name: str) -> str:
    return f"{name}({', '.join(param.name for param in call.params)})"


def library_source(library: Library) -> str:
    lines = ['#include "calls.h"']
    for symbol, (call, is_per_thread) in library.exports.items():
        run = _called(call, f"ob_{call.alias or call.symbol}")
        if call.alias:
            run = f"ob_prepare_runtime({call.needs_context:d}); if (!returned) returned = {run}"
        first = call.params[0] if call.params else None
        if (
            first
            and first.kind in (Kind.OUT, Kind.NEW)
            and call.mode is Mode.LOCAL
            and not call.allows_null
        ):
            run = f"{library.invalid_value}; if ({first.name}) {{ returned = {run}; }}"
        if library.name == "cudart" and call.returns == "int" and not call.handles_errors:
            run += "; ob_note_error(returned)"
        enter = f"ob_enter({int(is_per_thread)}, __builtin_return_address(0));"
        body = (
            f"{run}; ob_leave();"
            if call.returns == "void"
            else f"{call.returns} returned = {run}; ob_leave(); return returned;"
        )
        lines.append(f"{_declared(call, symbol)} {{ {enter} {body} }}")
    has_no_status = set((NAMES / "no-status.txt").read_text().split())
    for symbol in library.stubs:
        noting = f"ob_note_error({library.not_supported}); " * (library.name == "cudart")
        noting += "ob_end_program(); " * (symbol in has_no_status)
        lines.append(
            f"int {symbol}(void) "
            f'{{ ob_lacks("{_bare(symbol)}"); {noting}return {library.not_supported}; }}'
        )
    if library.name == "cuda":
        lines += _index(library)
    return "\n".join(lines)


def _bare(symbol: str) -> str:
    return re.sub(r"(_v\d)?(_pt(sz|ds))?$", "", symbol)


def _index(driver: Library) -> list[str]:
    entries = [
        (call.name, call.since, int(own), symbol) for symbol, (call, own) in driver.exports.items()
    ]
    known = {name for name, *_ in entries}
    entries += [
        (_bare(symbol), 0, 0, symbol) for symbol in driver.stubs if _bare(symbol) not in known
    ]
    rows = (f'{{"{name}", {since}, {own}, (Ptr){symbol}}},' for name, since, own, symbol in entries)
    return [
        "static const struct Entry entries[] = {",
        *rows,
        "{0}};",
        "__attribute__((constructor)) static void start(void) { ob_set_entries(entries); }",
    ]


def calls_header() -> str:
    own = (call for library in LIBRARIES for call in library.calls if not call.alias)
    return "\n".join(
        [
            "#pragma once",
            _TYPES,
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "#pragma GCC visibility push(default)",
            "struct Entry { const char* name; int since, is_per_thread; Ptr function; };",
            "void ob_set_entries(const struct Entry* entries);",
            "void ob_enter(int is_per_thread, Ptr caller);\nvoid ob_leave(void);",
            "void ob_lacks(const char* name);\nvoid ob_end_program(void);",
            "int ob_prepare_runtime(int needs_context);\nvoid ob_note_error(int error);",
            *(f"{_declared(call, f'ob_{call.symbol}')};" for call in own),
            "#pragma GCC visibility pop",
            "#ifdef __cplusplus\n}\n#endif\n",
        ]
    )


def constants_header() -> str:
    enums = {
        "Type": HANDLES,
        "Kind": [k.name.title() for k in Kind],
        "Mode": [m.name.title() for m in Mode],
    }
    return "\n".join(
        [
            *(
                f"enum class {name} {{ {', '.join(f'k{m}' for m in members)} }};"
                for name, members in enums.items()
            ),
            f'constexpr char kMagic[] = "{SHIM.magic.decode()}", kTableHash[] = "{TABLE_HASH}";',
            f'constexpr char kTrueWords[] = " {" ".join(settings.TRUE_WORDS)} ";',
            f'constexpr char kDeviceMagic[] = "{DEVICE.magic.decode()}";',
            f"constexpr int kProtocolVersion = {SHIM.version}, kDefaultPort = "
            f"{settings.DEFAULT_SHIM_PORT}, kCudaVersion = {CUDA_VERSION};",
            *(f"{_declared(call, f'send_{call.symbol}')};" for call in FORWARDED),
        ]
    )


def table_source() -> str:
    """Each forwarded call's description, and the errors' names."""
    lines = []
    for number, call in enumerate(FORWARDED):
        names = [param.name for param in call.params]
        params = (
            f"{{Kind::k{p.kind.name.title()}, Type({p.handle}), {p.size}, {p.size_param}}}"
            for p in call.params
        )
        typed_at = [
            next((names.index(name) for name in (own, "result_type") if name in names), -1)
            for own in ("compute", "c_type")
        ]
        flags = (call.is_blas, call.needs_context, call.handles_errors, call.is_upload, call.joins)
        mode = f"Mode::k{call.mode.name.title()}"
        fields = [number, f'"{call.name}"', mode, *map(int, flags), *typed_at]
        fields.append(f"{{{', '.join(params)}}}")
        row = f"{{{', '.join(map(str, fields))}}}"
        words = ", ".join(f"uint64_t({name})" for name in names)
        lines.append(
            f"{_declared(call, f'outboard::send_{call.symbol}')} "
            f"{{ static const Row& row = *new Row{row}; return forward(row, {{{words}}}); }}"
        )
        if call.symbol.startswith("cu") and not call.by_hand:
            lines.append(
                f"{_declared(call, f'ob_{call.symbol}')} "
                f"{{ return {_called(call, f'send_{call.symbol}')}; }}"
            )
    lines.append("const ErrorName outboard::kErrorNames[] = {")
    for code, driver, runtime in map(str.split, (NAMES / "errors.txt").read_text().splitlines()):
        spaced = (
            re.sub(r"(?<=[a-z])(?=[A-Z])", " ", runtime)
            if driver == "-"
            else driver.replace("_", " ")
        )
        prefixes = ("CUDA_", "cuda") if code == "0" else ("CUDA_ERROR_", "cudaError")
        names = [
            "nullptr" if name == "-" else f'"{prefix}{name}"'
            for prefix, name in zip(prefixes, (driver, runtime), strict=True)
        ]
        lines.append(f'{{{code}, {", ".join(names)}, "{_WORDS.get(int(code), spaced.lower())}"}},')
    return "\n".join([*lines, "{-1, nullptr, nullptr, nullptr}};\n"])
