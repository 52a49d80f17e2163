"""What must be known of a host before anything is downloaded to it."""

import ctypes
import importlib.util
import re
import shutil
import sys
from typing import Any

from outboard.process import children
from outboard.remote.agent.base import ROOT

SMI_SECONDS = 30


def facts() -> dict[str, Any]:
    return {
        "python": sys.executable,
        "python_version": "{}.{}".format(*sys.version_info),
        "has_venv": all(map(importlib.util.find_spec, ("venv", "ensurepip"))),
        "folder": str(ROOT),
        "free_bytes": shutil.disk_usage(next(p for p in (ROOT, *ROOT.parents) if p.exists())).free,
        **(_from_nvml() or _from_smi()),
    }


def _from_nvml() -> dict[str, Any] | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        version, count = ctypes.create_string_buffer(96), ctypes.c_uint()
        if nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(version, len(version)):
            return None
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        capabilities = []
        for index in range(count.value):
            handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
            if not (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
                or nvml.nvmlDeviceGetCudaComputeCapability(
                    handle, ctypes.byref(major), ctypes.byref(minor)
                )
            ):
                capabilities.append(10 * major.value + minor.value)
    except (OSError, AttributeError):
        return None
    return {"driver": version.value.decode(errors="replace"), "capabilities": capabilities}


def _smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    if not shutil.which(command[0]):
        return ""
    done = children.run_one(command, SMI_SECONDS, splits_output=True)
    return (done.output + done.errors)[:2000].strip()


def _from_smi() -> dict[str, Any]:
    answer = _smi("driver_version")
    if not (version := re.match(r"\d{3,}(\.\d+)+", answer)):
        return {"driver": None, "driver_problem": answer.partition("\n")[0]}
    found = re.findall(r"^(\d{1,2})\.(\d)$", _smi("compute_cap"), re.MULTILINE)
    return {"driver": version[0], "capabilities": [int(major + minor) for major, minor in found]}
