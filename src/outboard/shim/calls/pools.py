"""libcuda's stream-ordered allocator."""

from outboard.shim.rows import BATCH, LOCAL, WAIT, Call, Mode


def _call(symbol: str, signature: str, mode: Mode) -> Call:
    return Call(symbol, signature, mode, since=11020, by_hand=True)


CALLS = (
    _call("cuMemAllocAsync", "DevPtr* address, size_t size, Stream stream", WAIT),
    _call(
        "cuMemAllocFromPoolAsync", "DevPtr* address, size_t size, Pool pool, Stream stream", WAIT
    ),
    _call("cuMemFreeAsync", "DevPtr address, Stream stream", BATCH),
    _call("cuDeviceGetDefaultMemPool", "Pool* pool, int device", WAIT),
    _call("cuDeviceGetMemPool", "Pool* pool, int device", LOCAL),
    _call("cuMemPoolCreate", "Pool* pool, In[88] properties", WAIT),
    _call("cuMemPoolDestroy", "~Pool pool", WAIT),
    _call("cuMemPoolTrimTo", "Pool pool, size_t kept", BATCH),
    _call("cuMemPoolGetAttribute", "Pool pool, int attribute, Out[8] value", WAIT),
    _call("cuMemPoolSetAttribute", "Pool pool, int attribute, In[8] value", WAIT),
    _call("cuMemPoolSetAccess", "Pool pool, In[12] access, size_t count", WAIT),
)
