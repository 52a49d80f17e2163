"""What must be known of a host before anything is downloaded to it."""

import ctypes
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from outboard.process import children
from outboard.remote.agent.base import ROOT, write_record
from outboard.remote.agent.jobs import schedulers_here

SMI_SECONDS = 30


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


def facts(needs_gpu: bool = True) -> dict[str, Any]:
    return {
        "python": sys.executable,
        "python_version": "{}.{}".format(*sys.version_info),
        "machine": os.uname().machine,
        "folder": str(ROOT),
        "forbids_programs": bool(os.statvfs(_nearest()).f_flag & os.ST_NOEXEC),
        "mask": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "schedulers": schedulers_here(),
        "driver": None,
        "driver_problem": "",
        "capabilities": [],
        "free_by_gpu": {},
        **((_from_nvml() or _from_smi()) if needs_gpu else {}),
    }


def note_node(path: str) -> None:
    """This runs in a job. A node that shows no driver is not remembered."""
    found = facts()
    print(found["driver_problem"], flush=True)
    if found["driver"]:
        kept = {name: found[name] for name in ("machine", "driver", "capabilities")}
        write_record(Path(path), kept | {"seen": time.time()})


def _nearest() -> Path:
    return next(path for path in (ROOT, *ROOT.parents) if path.exists())


def free_bytes() -> int:
    return shutil.disk_usage(_nearest()).free


def has_library(soname: str) -> bool:
    try:
        ctypes.CDLL(soname)
    except OSError:
        return False
    return True


def _from_nvml() -> dict[str, Any] | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        version, count = ctypes.create_string_buffer(96), ctypes.c_uint()
        if nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(version, len(version)):
            return None
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        capabilities, free = [], {}
        for index in range(count.value):
            handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
                continue
            parts = ctypes.byref(major), ctypes.byref(minor)
            if not nvml.nvmlDeviceGetCudaComputeCapability(handle, *parts):
                capabilities.append(10 * major.value + minor.value)
            uuid, memory = ctypes.create_string_buffer(96), _Memory()
            if not nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid)):
                nvml.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory))
                free[uuid.value.decode(errors="replace")] = memory.free
    except (OSError, AttributeError):
        return None
    driver = version.value.decode(errors="replace")
    return {"driver": driver, "capabilities": capabilities, "free_by_gpu": free}


def smi(query: str) -> str:
    command = ["nvidia-smi", query, "--format=csv,noheader"]
    if not shutil.which(command[0]):
        return ""
    done = children.run_one(command, SMI_SECONDS, splits_output=True)
    return (done.output + done.errors)[:20_000].strip()


def _from_smi() -> dict[str, Any]:
    answer = smi("--query-gpu=driver_version")
    if not (version := re.match(r"\d{3,}(\.\d+)+", answer)):
        return {"driver": None, "driver_problem": answer.partition("\n")[0][:2000]}
    found = re.findall(r"^(\d{1,2})\.(\d)$", smi("--query-gpu=compute_cap"), re.MULTILINE)
    return {"driver": version[0], "capabilities": [int(major + minor) for major, minor in found]}
