"""What to say of a failure that shows no known cause. Its cause may be anything."""

import re

# A line that reports an error, in any program's words. It is for RE2.
ERROR_LINE = (
    rb"(?m:^|[^\w-])((\w+\.)*[A-Z]\w*(Error|Exception)|Error|Exception|error|fatal|FATAL|panic): "
    rb"|\bERROR[ :\]]|\berror loading model"
)
# These are how a mistake in Python usually shows, though a library's version can bring any about.
_MISTAKE = re.compile(
    r"(E +)?(Key|Name|UnboundLocal|Index|Type|Value|Attribute|ZeroDivision|Syntax|Indentation)Error"
)
_LIBRARY_FRAME = re.compile(r"(site|dist)-packages")
_ABOUT_GPUS = re.compile(r"cuda|gpu|device|nccl|driver|memory|kernel", re.IGNORECASE)
_IMPORT = re.compile(r"(E +)?(ModuleNotFound|Import)Error")

NOT_RECOGNISED = "The first error was not recognised"
WHOLE_LOG = (
    "give the whole log, with stderr and every rank: a launcher's last lines say only that a "
    "process ended."
)


def summary_of(error: str, traceback: str) -> str:
    if not traceback:
        return (
            f"{NOT_RECOGNISED}, so its cause is unknown. If it only tells of another, {WHOLE_LOG}"
        )
    if _IMPORT.match(error):
        return (
            f"{NOT_RECOGNISED}. An import failed: check that this environment has the package, in "
            "the version that the program needs."
        )
    frames = re.findall(r'File ".*", line \d', traceback)
    is_own = frames and not _LIBRARY_FRAME.search(frames[-1])
    if is_own and _MISTAKE.match(error) and not _ABOUT_GPUS.search(error):
        return f"{NOT_RECOGNISED}. It looks like an error in the program itself."
    return (
        f"{NOT_RECOGNISED}, so its cause is unknown: it may be the program, a package or the "
        "machine. `outboard doctor` tests the GPU and its setup."
    )
