"""libcudart. None of its calls travels: each is made of the driver's."""

from outboard.shim.calls import driver, graphs, pools
from outboard.shim.rows import Call

DRIVER_CALLS = (*driver.CALLS, *graphs.CALLS, *pools.CALLS)
_DRIVER = {call.symbol: call for call in DRIVER_CALLS}
_PEERS = "DevPtr to, int to_device, DevPtr from, int from_device, size_t size"
_FILL_2D = "DevPtr to, size_t pitch, int value, size_t width, size_t rows"
_FILL_3D = "Pitched to, int value, Extent extent"
_LAUNCH = "Function function, dim3 grid, dim3 block, Ptr* arguments, size_t shared, Stream stream"


def _twin(symbol: str, of: str) -> Call:
    row = _DRIVER[of]
    return Call(
        symbol,
        row.signature,
        alias=of,
        needs_context=row.needs_context,
        allows_null=row.allows_null,
    )


def _twins(*names: str) -> list[Call]:
    return [_twin(f"cuda{name}", f"cu{name}") for name in names]


CALLS = (
    # What nvcc emits
    Call("__cudaRegisterFatBinary", "Ptr wrapper", returns="Id"),
    Call("__cudaRegisterFatBinaryEnd", "Library library", returns="void"),
    Call("__cudaUnregisterFatBinary", "Library library", returns="void"),
    Call(
        "__cudaRegisterFunction",
        "Library library, Ptr stub, Ptr unused, Str name, int limit, Ptr a, Ptr b, Ptr c, Ptr d, "
        "Ptr e",
        returns="void",
    ),
    Call(
        "__cudaRegisterVar",
        "Library library, Ptr shadow, Ptr unused, Str name, int is_extern, size_t size, int "
        "is_constant, int is_global",
        returns="void",
    ),
    Call(
        "__cudaRegisterManagedVar",
        "Library library, Ptr shadow, Ptr unused, Str name, int is_extern, size_t size, int "
        "is_constant, int is_global",
        returns="void",
    ),
    Call("__cudaInitModule", "Library library", returns="uint8_t"),
    Call("__cudaPushCallConfiguration", "dim3 grid, dim3 block, size_t shared, Stream stream"),
    Call("__cudaPopCallConfiguration", "dim3* grid, dim3* block, size_t* shared, Ptr stream"),
    Call("__cudaGetKernel", "Kernel* kernel, Ptr stub"),
    Call(
        "__cudaLaunchKernel",
        "Kernel kernel, dim3 grid, dim3 block, Ptr* arguments, size_t shared, Stream stream",
    ),
    # Errors and devices
    Call("cudaGetLastError", "", handles_errors=True),
    Call("cudaPeekAtLastError", "", handles_errors=True),
    Call("cudaGetErrorName", "int error", returns="const char*"),
    Call("cudaGetErrorString", "int error", returns="const char*"),
    Call("cudaDriverGetVersion", "int* version"),
    Call("cudaRuntimeGetVersion", "int* version"),
    Call("cudaGetDriverEntryPoint", "Str name, Ptr* function, size_t flags, int* found"),
    Call(
        "cudaGetDriverEntryPointByVersion",
        "Str name, Ptr* function, unsigned version, size_t flags, int* found",
    ),
    _twin("cudaProfilerStart", "cuProfilerStart"),
    _twin("cudaProfilerStop", "cuProfilerStop"),
    _twin("cudaGetDeviceCount", "cuDeviceGetCount"),
    Call("cudaGetDevice", "int* device"),
    Call("cudaSetDevice", "int device"),
    Call("cudaGetDeviceFlags", "unsigned* flags"),
    Call("cudaSetDeviceFlags", "unsigned flags"),
    Call("cudaGetDeviceProperties", "Out[1008] properties, int device"),
    _twin("cudaDeviceGetAttribute", "cuDeviceGetAttribute"),
    _twin("cudaDeviceGetPCIBusId", "cuDeviceGetPCIBusId"),
    _twin("cudaDeviceCanAccessPeer", "cuDeviceCanAccessPeer"),
    _twin("cudaDeviceGetLimit", "cuCtxGetLimit"),
    _twin("cudaDeviceSetLimit", "cuCtxSetLimit"),
    _twin("cudaDeviceGetStreamPriorityRange", "cuCtxGetStreamPriorityRange"),
    _twin("cudaDeviceSynchronize", "cuCtxSynchronize"),
    Call("cudaDeviceReset", ""),
    Call("cudaDeviceEnablePeerAccess", "int peer, unsigned flags"),
    Call("cudaDeviceDisablePeerAccess", "int peer"),
    # Memory
    Call("cudaMalloc", "DevPtr* address, size_t size"),
    Call("cudaMallocPitch", "DevPtr* address, size_t* pitch, size_t width, size_t rows"),
    Call("cudaMalloc3D", "Pitched* made, Extent extent"),
    _twin("cudaFree", "cuMemFree_v2"),
    _twin("cudaMallocAsync", "cuMemAllocAsync"),
    _twin("cudaMallocFromPoolAsync", "cuMemAllocFromPoolAsync"),
    _twin("cudaFreeAsync", "cuMemFreeAsync"),
    *_twins("DeviceGetDefaultMemPool", "DeviceGetMemPool", "MemPoolCreate", "MemPoolDestroy"),
    *_twins("MemPoolTrimTo", "MemPoolGetAttribute", "MemPoolSetAttribute", "MemPoolSetAccess"),
    Call("cudaCreateChannelDesc", "int x, int y, int z, int w, int kind", returns="Channel"),
    _twin("cudaMemGetInfo", "cuMemGetInfo_v2"),
    _twin("cudaMallocHost", "cuMemAllocHost_v2"),
    _twin("cudaHostAlloc", "cuMemHostAlloc"),
    _twin("cudaFreeHost", "cuMemFreeHost"),
    _twin("cudaHostRegister", "cuMemHostRegister_v2"),
    _twin("cudaHostUnregister", "cuMemHostUnregister"),
    Call("cudaPointerGetAttributes", "Out[88] attributes, DevPtr address"),
    Call("cudaMemcpy", "DevPtr to, DevPtr from, size_t size, int kind"),
    Call("cudaMemcpyAsync", "DevPtr to, DevPtr from, size_t size, int kind, Stream stream"),
    Call(
        "cudaMemcpy2D",
        "DevPtr to, size_t to_pitch, DevPtr from, size_t from_pitch, size_t width, size_t rows, "
        "int kind",
    ),
    Call(
        "cudaMemcpy2DAsync",
        "DevPtr to, size_t to_pitch, DevPtr from, size_t from_pitch, size_t width, size_t rows, "
        "int kind, Stream stream",
    ),
    Call("cudaMemcpy3D", "In[160] copy"),
    Call("cudaMemcpy3DAsync", "In[160] copy, Stream stream"),
    Call("cudaMemcpyPeer", _PEERS),
    Call("cudaMemcpyPeerAsync", f"{_PEERS}, Stream stream"),
    Call("cudaMemcpy3DPeer", "In[168] copy"),
    Call("cudaMemcpy3DPeerAsync", "In[168] copy, Stream stream"),
    Call("cudaMemcpyToSymbol", "Ptr symbol, DevPtr from, size_t size, size_t offset, int kind"),
    Call(
        "cudaMemcpyToSymbolAsync",
        "Ptr symbol, DevPtr from, size_t size, size_t offset, int kind, Stream stream",
    ),
    Call("cudaMemcpyFromSymbol", "DevPtr to, Ptr symbol, size_t size, size_t offset, int kind"),
    Call(
        "cudaMemcpyFromSymbolAsync",
        "DevPtr to, Ptr symbol, size_t size, size_t offset, int kind, Stream stream",
    ),
    Call("cudaGetSymbolAddress", "DevPtr* address, Ptr symbol"),
    Call("cudaGetSymbolSize", "size_t* size, Ptr symbol"),
    Call("cudaMemset", "DevPtr to, int value, size_t count", alias="cuMemsetD8_v2"),
    Call(
        "cudaMemsetAsync",
        "DevPtr to, int value, size_t count, Stream stream",
        alias="cuMemsetD8Async",
    ),
    Call("cudaMemset2D", _FILL_2D, alias="cuMemsetD2D8_v2"),
    Call("cudaMemset2DAsync", f"{_FILL_2D}, Stream stream", alias="cuMemsetD2D8Async"),
    Call("cudaMemset3D", _FILL_3D),
    Call("cudaMemset3DAsync", f"{_FILL_3D}, Stream stream"),
    # Kernels. The core takes a kernel's stub for a function.
    Call("cudaLaunchKernel", _LAUNCH),
    Call("cudaLaunchCooperativeKernel", _LAUNCH),
    Call("cudaGetKernel", "Kernel* kernel, Ptr stub", alias="__cudaGetKernel"),
    _twin("cudaGetFuncBySymbol", "cuKernelGetFunction"),
    *_twins("LibraryLoadData", "LibraryGetKernel", "LibraryGetGlobal", "LibraryUnload"),
    Call("cudaKernelSetAttributeForDevice", "Kernel kernel, int attribute, int value, int device"),
    Call("cudaLaunchKernelExC", "In[56] config, Function function, Ptr* arguments"),
    Call("cudaFuncGetAttributes", "Out[144] attributes, Function function"),
    _twin("cudaFuncSetAttribute", "cuFuncSetAttribute"),
    _twin("cudaFuncSetCacheConfig", "cuFuncSetCacheConfig"),
    _twin("cudaFuncGetParamInfo", "cuFuncGetParamInfo"),
    _twin(
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor",
        "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    ),
    _twin(
        "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
        "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    ),
    # Streams and events
    Call("cudaStreamCreate", "Stream* stream"),
    _twin("cudaStreamCreateWithFlags", "cuStreamCreate"),
    _twin("cudaStreamCreateWithPriority", "cuStreamCreateWithPriority"),
    _twin("cudaStreamDestroy", "cuStreamDestroy_v2"),
    _twin("cudaStreamSynchronize", "cuStreamSynchronize"),
    _twin("cudaStreamQuery", "cuStreamQuery"),
    _twin("cudaStreamWaitEvent", "cuStreamWaitEvent"),
    _twin("cudaStreamGetFlags", "cuStreamGetFlags"),
    _twin("cudaStreamGetPriority", "cuStreamGetPriority"),
    _twin("cudaStreamGetDevice", "cuStreamGetDevice"),
    Call("cudaEventCreate", "Event* event"),
    _twin("cudaEventCreateWithFlags", "cuEventCreate"),
    _twin("cudaEventDestroy", "cuEventDestroy_v2"),
    _twin("cudaEventRecord", "cuEventRecord"),
    _twin("cudaEventRecordWithFlags", "cuEventRecordWithFlags"),
    _twin("cudaEventQuery", "cuEventQuery"),
    _twin("cudaEventSynchronize", "cuEventSynchronize"),
    _twin("cudaEventElapsedTime", "cuEventElapsedTime"),
    # Graphs
    _twin("cudaStreamBeginCapture", "cuStreamBeginCapture_v2"),
    _twin("cudaStreamGetCaptureInfo", "cuStreamGetCaptureInfo_v3"),
    _twin("cudaGraphInstantiate", "cuGraphInstantiateWithFlags"),
    _twin("cudaGraphExecUpdate", "cuGraphExecUpdate_v2"),
    *_twins("StreamEndCapture", "StreamIsCapturing", "ThreadExchangeStreamCaptureMode"),
    *_twins("GraphClone", "GraphGetNodes", "GraphDestroy", "GraphInstantiateWithFlags"),
    *_twins("GraphUpload", "GraphLaunch", "GraphExecDestroy", "DeviceGraphMemTrim"),
    *_twins("DeviceGetGraphMemAttribute", "DeviceSetGraphMemAttribute"),
)
