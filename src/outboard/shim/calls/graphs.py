"""libcuda's stream capture and graphs. The server's driver does the capturing."""

from outboard.shim.rows import BATCH, FIRST, WAIT, Call

_INFO = "Stream stream, int* status, size_t* id"
_NODES = f"{_INFO}, Graph* graph, Ptr* nodes"
CALLS = (
    Call("cuStreamBeginCapture_v2", "Stream stream, int mode", BATCH, since=10010, by_hand=True),
    Call("cuStreamEndCapture", "Stream stream, Graph* graph", BATCH, since=10000, by_hand=True),
    Call("cuStreamIsCapturing", "Stream stream, int* status", WAIT, since=10000, by_hand=True),
    Call("cuStreamGetCaptureInfo", _INFO, since=10010),
    Call("cuStreamGetCaptureInfo_v2", f"{_NODES}, size_t* count", since=11030),
    Call("cuStreamGetCaptureInfo_v3", f"{_NODES}, Ptr* edges, size_t* count", since=12030),
    Call("cuThreadExchangeStreamCaptureMode", "int* mode", since=10010, needs_context=False),
    Call("cuGraphClone", "Graph* copy, Graph graph", WAIT, since=10000, by_hand=True),
    Call(
        "cuGraphGetNodes", "Graph graph, Ptr nodes, size_t* count", FIRST, since=10000, by_hand=True
    ),
    Call("cuGraphDestroy", "~Graph graph", BATCH, since=10000, by_hand=True),
    Call(
        "cuGraphInstantiateWithFlags",
        "GraphExec* ready, Graph graph, size_t flags",
        WAIT,
        since=11040,
        by_hand=True,
    ),
    Call(
        "cuGraphExecUpdate_v2",
        "GraphExec ready, Graph graph, Out[24] result",
        WAIT,
        since=12000,
        by_hand=True,
    ),
    Call("cuGraphUpload", "GraphExec ready, Stream stream", BATCH, since=11010),
    Call("cuGraphLaunch", "GraphExec ready, Stream stream", BATCH, since=10000, by_hand=True),
    Call("cuGraphExecDestroy", "~GraphExec ready", BATCH, since=10000, by_hand=True),
    Call("cuDeviceGraphMemTrim", "int device", WAIT, since=11040),
    Call(
        "cuDeviceGetGraphMemAttribute", "int device, int attribute, Out[8] value", WAIT, since=11040
    ),
    Call(
        "cuDeviceSetGraphMemAttribute", "int device, int attribute, In[8] value", WAIT, since=11040
    ),
)
