// Devices and contexts, and making streams and events.
#include "core.h"

namespace outboard {
namespace {

constexpr size_t kAttributes = 160;
// Memory that is shared with the host, mapped, managed or virtual; pools on the host; and IPC.
constexpr int kAbsentFeatures[] = {18,  19,  83,  88,  89,  91,  92,  93,  94,  96,
                                   100, 101, 102, 103, 114, 116, 119, 122, 123, 124,
                                   125, 128, 132, 141, 142, 143, 144, 145};

// A mask that `outboard run` inherited was about this machine's own GPUs.
const char* own_mask() {
  const char *mask = getenv("CUDA_VISIBLE_DEVICES"), *inherited = getenv("OUTBOARD_INHERITED_MASK");
  return mask && inherited && !std::strcmp(mask, inherited) ? nullptr : mask;
}

void forget_context(Id context) {
  forget_memory(context), forget_progress(context), forget_captures(context);
  release_staging();  // Before its addresses can be given out again.
  for (auto each = state.objects.begin(); each != state.objects.end();)
    each = each->second.context == context ? state.objects.erase(each) : std::next(each);
  state.first_replies.clear();
}

void note_context(Id context, int device) {
  state.objects[context] = {Type::kContext, context, device};
}

int end_primary(int device, int (*send)(int)) {
  Device& own = state.devices[device];
  if (!find(own.primary, Type::kContext)) return 0;
  release_spare_blocks();
  state.poison = 0;  // If it was another context's, the next wait says so again.
  const int status = send(device);
  forget_context(own.primary);
  return status;
}

}  // namespace

Id current_context() { return this_thread().contexts.empty() ? 0 : this_thread().contexts.back(); }

int check_device(int device) {
  TRY(link_status());
  return device >= 0 && size_t(device) < state.devices.size() ? 0 : kInvalidDevice;
}

int check_context(Id context) {
  TRY(link_status());
  return find(context, Type::kContext) ? 0 : context ? kContextDestroyed : kInvalidContext;
}

int attribute(int number, Id context) {
  return state.devices[state.objects[context].device].attributes[number];
}

// The server has one thread, so a thread's own stream is an ordinary blocking one.
int resolve_stream(Id& stream) {
  if (stream == 0) stream = this_thread().default_stream;
  if (stream != kPerThreadStream) return 0;
  Id& own = this_thread().own_streams[current_context()];
  if (!find(own, Type::kStream)) TRY(send_cuStreamCreateWithPriority(&own, 0, 0));
  stream = own;
  return 0;
}

}  // namespace outboard

int ob_cuInit(unsigned flags) {
  if (flags) return kInvalidValue;
  if (state.init_result != kNotInitialized) return state.init_result;
  TRY(state.init_result = open_link());
  const char* mask = own_mask();
  TRY(state.init_result = send_describe(mask != nullptr, mask ? mask : ""));
  const std::string& reply = state.reply;  // The version, and then each device's attributes.
  state.version = std::min(read_at<int>(reply.data()), kCudaVersion);
  for (size_t at = 4; at + 4 * kAttributes <= reply.size(); at += 4 * kAttributes) {
    std::vector<int>& attributes = state.devices.emplace_back().attributes;
    attributes.resize(kAttributes);
    std::memcpy(attributes.data(), &reply[at], 4 * kAttributes);
    for (const int feature : kAbsentFeatures) attributes[feature] = 0;
  }
  return 0;
}

int ob_cuDriverGetVersion(int* version) {
  return give(version, ob_cuInit(0) ? kCudaVersion : state.version);
}

int ob_cuDeviceGet(int* device, int ordinal) {
  TRY(check_device(ordinal));
  return give(device, ordinal);
}

int ob_cuDeviceGetCount(int* count) {
  *count = state.devices.size();
  return link_status();
}

int ob_cuDeviceGetAttribute(int* value, int number, int device) {
  TRY(check_device(device));
  if (number < 1 || size_t(number) >= kAttributes) return kInvalidValue;
  const int found = state.devices[device].attributes[number];
  return found == INT32_MIN ? kInvalidValue : give(value, found);
}

int ob_cuDeviceComputeCapability(int* major, int* minor, int device) {
  TRY(ob_cuDeviceGetAttribute(major, 75, device));
  return ob_cuDeviceGetAttribute(minor, 76, device);
}

int ob_cuDevicePrimaryCtxRetain(Id* context, int device) {
  TRY(check_device(device));
  if (!context) return kInvalidValue;
  Device& own = state.devices[device];
  if (!find(own.primary, Type::kContext)) {
    // It keeps its id over a reset, as threads may still have it current.
    state.made_id = own.primary;
    TRY(send_cuDevicePrimaryCtxRetain(&own.primary, device));
    note_context(own.primary, device);
  }
  ++own.retained;
  return give(context, own.primary);
}

int ob_cuDevicePrimaryCtxRelease_v2(int device) {
  TRY(check_device(device));
  if (state.devices[device].retained == 0) return kInvalidContext;
  return --state.devices[device].retained ? 0
                                          : end_primary(device, send_cuDevicePrimaryCtxRelease_v2);
}

int ob_cuDevicePrimaryCtxReset_v2(int device) {
  TRY(check_device(device));
  return end_primary(device, send_cuDevicePrimaryCtxReset_v2);
}

// PyTorch asks this at every step.
int ob_cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  TRY(check_device(device));
  TRY(send_cuDevicePrimaryCtxGetState(device, flags, nullptr));
  return give(is_active, find(state.devices[device].primary, Type::kContext) != nullptr);
}

int ob_cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) {
  state.first_replies.clear();
  return send_cuDevicePrimaryCtxSetFlags_v2(device, flags);
}

int ob_cuCtxCreate_v2(Id* context, unsigned flags, int device) {
  TRY(check_device(device));
  TRY(send_cuCtxCreate_v2(context, flags, device));
  note_context(*context, device);
  return ob_cuCtxPushCurrent_v2(*context);
}

int ob_cuCtxCreate_v3(Id* context, Ptr, int count, unsigned flags, int device) {
  return count ? lacks("A context with an affinity") : ob_cuCtxCreate_v2(context, flags, device);
}

int ob_cuCtxCreate_v4(Id* context, Ptr options, unsigned flags, int device) {
  const bool has_options = options && (read_at<int>(options, 8) || read_at<Ptr>(options, 16));
  return ob_cuCtxCreate_v3(context, nullptr, has_options, flags, device);
}

int ob_cuCtxDestroy_v2(Id context) {
  const Object* found = find(context, Type::kContext);
  if (!found || state.devices[found->device].primary == context) return kInvalidContext;
  release_spare_blocks();
  state.poison = 0;
  const int status = send_cuCtxDestroy_v2(context);
  forget_context(context);
  if (current_context() == context) this_thread().contexts.pop_back();
  return status;
}

int ob_cuCtxGetCurrent(Id* context) {
  TRY(link_status());
  return give(context, current_context());
}

int ob_cuCtxSetCurrent(Id context) {
  TRY(link_status());
  if (context && !find(context, Type::kContext)) return kInvalidContext;
  if (current_context()) this_thread().contexts.pop_back();
  return context ? ob_cuCtxPushCurrent_v2(context) : 0;
}

int ob_cuCtxPushCurrent_v2(Id context) {
  TRY(check_context(context));
  this_thread().contexts.push_back(context);
  return 0;
}

int ob_cuCtxPopCurrent_v2(Id* context) {
  if (!current_context()) return kInvalidContext;
  give(context, current_context());
  this_thread().contexts.pop_back();
  return 0;
}

int ob_cuCtxGetDevice_v2(int* device, Id context) {
  TRY(check_context(context = context ? context : current_context()));
  return give(device, state.objects[context].device);
}

int ob_cuCtxGetDevice(int* device) { return ob_cuCtxGetDevice_v2(device, 0); }

int ob_cuCtxEnablePeerAccess(Id peer, unsigned flags) {
  return flags ? kInvalidValue : send_set_peer_access(0, peer, true);
}
int ob_cuCtxDisablePeerAccess(Id peer) { return send_set_peer_access(0, peer, false); }

int ob_cuStreamCreate(Id* stream, unsigned flags) {
  return ob_cuStreamCreateWithPriority(stream, flags, 0);
}

int ob_cuStreamCreateWithPriority(Id* stream, unsigned flags, int priority) {
  TRY(flags > 1 ? kInvalidValue : send_cuStreamCreateWithPriority(stream, flags, priority));
  return give(&state.objects[*stream].is_blocking, flags == 0);
}

int ob_cuStreamGetCtx(Id stream, Id* context) {
  const Object* found = find(stream, Type::kStream);
  if (!found && stream > kPerThreadStream) return kInvalidHandle;
  TRY(check_context(found ? found->context : current_context()));
  return give(context, found ? found->context : current_context());
}

int ob_cuStreamGetCtx_v2(Id stream, Id* context, Ptr* green) {
  give(green, nullptr);
  return ob_cuStreamGetCtx(stream, context);
}

int ob_cuStreamGetDevice(Id stream, int* device) {
  Id context;
  TRY(ob_cuStreamGetCtx(stream, &context));
  return ob_cuCtxGetDevice_v2(device, context);
}

int ob_cuEventCreate(Id* event, unsigned flags) {
  if (flags > 7) return kInvalidValue;
  return flags & 4 ? lacks("An event for other processes") : send_cuEventCreate(event, flags);
}

int ob_cuEventElapsedTime_v2(float* ms, Id start, Id end) {
  return send_cuEventElapsedTime(ms, start, end);
}
