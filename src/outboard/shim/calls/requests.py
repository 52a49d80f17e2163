"""The requests of our own that calls are made of. Each is a method of a part of the server."""

from outboard.shim.rows import BATCH, FIRST, NOTICE, WAIT, Call

_LAUNCH = "Function function, Stream stream, In[44] shape, size_t size, In[size] arguments"
_OPTIONS = "size_t option_size, In[option_size] options"
CALLS = (
    Call("describe", "int has_mask, Str mask", WAIT, needs_context=False),
    Call("drain", "", WAIT, needs_context=False, handles_errors=True),
    Call(
        "upload",
        "Stream stream, DevPtr to, size_t pitch, size_t rows, int is_sync, size_t size, In[size] "
        "data",
        BATCH,
        is_upload=True,
    ),
    Call("finish_stream", "Stream stream", BATCH, is_upload=True),
    Call("finish_context", "", BATCH),
    Call("ask_of_events", "size_t size, In[size] events", NOTICE, needs_context=False),
    Call("query_events", "size_t size, In[size] events", WAIT, needs_context=False),
    Call("set_peer_access", "Context own, Context peer, int is_on", WAIT),
    Call("encode_tensor_map", "Out[128] map, size_t address, In[144] layout", FIRST),
    Call(
        "download",
        "Stream stream, DevPtr from, size_t pitch, size_t rows, size_t size, Out[size] data",
        WAIT,
    ),
    Call("load", f"Module* module, size_t size, In[size] image, {_OPTIONS}", WAIT),
    Call("load_kept", f"Module* module, In[32] digest, {_OPTIONS}", WAIT),
    Call("look_up", "Function* function, Module module, Str name", WAIT),
    Call("launch", _LAUNCH, BATCH, joins=True),
    Call("launch_checked", _LAUNCH, FIRST),
    Call("start_link", "Link* link, size_t size, In[size] options", WAIT),
    Call(
        "add_to_link",
        f"Link link, int kind, Str name, size_t size, In[size] data, {_OPTIONS}",
        WAIT,
    ),
    Call("complete_link", "Link link", WAIT),
    Call("lt_attribute", "size_t size, In[size] descriptor, int attribute", FIRST),
    Call("lt_heuristic", "size_t size, In[size] descriptors, int count", FIRST),
    Call(
        "lt_matmul",
        "Stream stream, size_t size, In[size] descriptors, In[32] scalars, DevPtr alpha, DevPtr "
        "beta, DevPtr a, DevPtr b, DevPtr c, DevPtr d, size_t algo_size, In[algo_size] algo, "
        "DevPtr workspace, size_t workspace_size",
        FIRST,
    ),
    Call("lt_version", "", FIRST),
)
