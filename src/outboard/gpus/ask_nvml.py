"""A script: print what NVML says of the driver, then of each GPU as soon as that one answers."""

import json
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

_MODES = {
    nvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
}
_RECENT_SECONDS = 2
# By number, since older bindings lack their names.
_RECOVERY_FIELD = 230
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a reset", 7: "a reboot"}


def _tell(**record: Any) -> None:
    os.write(1, f"@outboard@{json.dumps(record)}\n".encode())


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Any query can be unsupported, or missing from an old driver."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def _instances(gpu: Any) -> list[dict[str, Any]]:
    found, slices = [], _ask(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0
    handles = (_ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, at) for at in range(slices))
    for each in filter(None, handles):
        if uuid := _ask(nvml.nvmlDeviceGetUUID, each):
            name = _ask(nvml.nvmlDeviceGetName, each) or ""
            profile = re.search(r"MIG ((?:(\d+)c\.)?(\d+)g\.\S+)", name)
            processes = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, each) or ()
            found.append(
                {
                    "uuid": uuid,
                    "profile": profile[1].lower() if profile else "unknown",
                    "share": int(profile[2] or profile[3]) / slices if profile else 1,
                    "pids": [process.pid for process in processes],
                }
            )
    return found


def _utilizations(gpu: Any) -> dict[int, int]:
    """A process that has run nothing lately has no sample."""
    since_microseconds = int((time.time() - _RECENT_SECONDS) * 1e6)
    found: dict[int, int] = {}
    for sample in _ask(nvml.nvmlDeviceGetProcessUtilization, gpu, since_microseconds) or ():
        found[sample.pid] = max(found.get(sample.pid, 0), sample.smUtil)
    return found


def _recovery(gpu: Any) -> str | None:
    values = _ask(nvml.nvmlDeviceGetFieldValues, gpu, [_RECOVERY_FIELD])
    is_known = values and values[0].nvmlReturn == nvml.NVML_SUCCESS
    return _RECOVERIES.get(values[0].value.uiVal) if is_known else None


def _describe(index: int) -> None:
    try:
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = _ask(nvml.nvmlDeviceGetMemoryInfo, gpu)
        detailed = _ask(nvml.nvmlDeviceGetMemoryInfo, gpu, nvml.nvmlMemory_v2)
        rates = _ask(nvml.nvmlDeviceGetUtilizationRates, gpu)
        capability = _ask(nvml.nvmlDeviceGetCudaComputeCapability, gpu)
        since_boot = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        busy, milliwatts = _utilizations(gpu), _ask(nvml.nvmlDeviceGetPowerUsage, gpu)
        holders = {
            process.pid: [process.pid, process.usedGpuMemory, kind, busy.get(process.pid)]
            for kind, query in (
                ("graphics", nvml.nvmlDeviceGetGraphicsRunningProcesses),
                ("compute", nvml.nvmlDeviceGetComputeRunningProcesses),
            )
            for process in _ask(query, gpu) or ()
        }
        _tell(
            index=index,
            uuid=_ask(nvml.nvmlDeviceGetUUID, gpu),
            name=_ask(nvml.nvmlDeviceGetName, gpu),
            total_bytes=memory and memory.total,
            free_bytes=memory and memory.free,
            reserved_bytes=detailed and detailed.reserved,
            utilization=rates and rates.gpu,
            capability=capability and 10 * capability[0] + capability[1],
            mode=_MODES.get(_ask(nvml.nvmlDeviceGetComputeMode, gpu), "default"),
            is_mig=bool((_ask(nvml.nvmlDeviceGetMigMode, gpu) or [0])[0]),
            instances=_instances(gpu),
            temperature_celsius=_ask(nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU),
            power_watts=milliwatts and milliwatts / 1000,
            recovery=_recovery(gpu),
            ecc_errors=_ask(nvml.nvmlDeviceGetTotalEccErrors, gpu, *since_boot),
            holders=list(holders.values()),
        )
    except nvml.NVMLError as error:
        _tell(index=index, error=error.value, text=str(error))


def main() -> None:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        _tell(error=error.value, text=str(error))
        return
    driver, cuda = _ask(nvml.nvmlSystemGetDriverVersion), _ask(nvml.nvmlSystemGetCudaDriverVersion)
    _tell(count=count, driver=driver, cuda=cuda and f"{cuda // 1000}.{cuda % 1000 // 10}")
    for index in range(count):
        threading.Thread(target=_describe, args=(index,)).start()


if __name__ == "__main__":
    main()
