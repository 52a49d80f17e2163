// Stream capture. The server's driver does it, and which streams take part is mirrored here.
// The server has one thread for all of the program's, so it always captures in the relaxed mode.
#include <utility>

#include "core.h"

namespace outboard {
namespace {

constexpr int kRelaxed = 2;

struct Capture {
  Id origin, context;
  bool has_forked = false;
  bool is_doubted = false;  // A call has failed since it began, and may have spoiled it.
};
auto& captures = *new std::map<Id, Capture>;  // By the id that its graph will have.

}  // namespace

bool is_any_capturing() { return !captures.empty(); }

Id capture_of(Id stream) {
  const Object* found = is_any_capturing() ? find(stream, Type::kStream) : nullptr;
  return found && captures.count(found->capture) ? found->capture : 0;
}

bool is_capturing(Id stream) { return capture_of(stream); }

// Such a refusal harms only the capture, so the program must get it at the call.
bool may_be_refused(Id stream) {
  if (!is_any_capturing()) return false;
  const Id capture = capture_of(stream);
  return capture ? captures[capture].is_doubted : stream <= kLegacyStream;
}

void doubt_captures() {
  for (auto& [id, capture] : captures) capture.is_doubted = true;
}

// A stream joins a capture by waiting for one of its events.
int join_capture(Id stream, Id event, unsigned flags) {
  const Object* found = find(event, Type::kEvent);
  const Id own = capture_of(stream), events = found ? found->capture : 0;
  const bool joins = !own && !flags && captures.count(events) && find(stream, Type::kStream);
  state.must_wait = flags || (own != events && !joins);
  TRY(send_cuStreamWaitEvent(stream, event, flags));
  if (joins) state.objects[stream].capture = events, captures[events].has_forked = true;
  return 0;
}

void forget_captures(Id context) {
  for (auto each = captures.begin(); each != captures.end();)
    each = each->second.context == context ? captures.erase(each) : std::next(each);
}

}  // namespace outboard

int ob_cuStreamBeginCapture_v2(Id stream, int mode) {
  TRY(resolve_stream(stream));
  if (mode < 0 || mode > kRelaxed) return kInvalidValue;
  if (stream <= kLegacyStream) return kCaptureUnsupported;
  if (is_capturing(stream)) return kIllegalState;
  release_spare_blocks();
  TRY(send_cuStreamBeginCapture_v2(stream, kRelaxed));
  Object& origin = state.objects[stream];
  captures[origin.capture = ++state.last_id] = {stream, origin.context};
  return 0;
}

// Only the driver can tell whether every stream that forked has come back.
int ob_cuStreamEndCapture(Id stream, Id* graph) {
  TRY(resolve_stream(stream));
  TRY(ob_cuStreamGetCtx(stream, nullptr));
  const Id id = capture_of(stream);
  if (!id) return kIllegalState;
  give(graph, 0);
  state.made_id = id, state.must_wait = captures[id].has_forked;
  const int status = send_cuStreamEndCapture(stream, graph);
  if (captures[id].origin != stream || !graph) return status;
  captures.erase(id);
  release_staging(status ? id : 0);
  return status;
}

int ob_cuStreamIsCapturing(Id stream, int* status) {
  TRY(resolve_stream(stream));
  TRY(ob_cuStreamGetCtx(stream, nullptr));
  if (!status) return kInvalidValue;
  return may_be_refused(stream) ? send_cuStreamIsCapturing(stream, status)
                                : give(status, is_capturing(stream));
}

int ob_cuStreamGetCaptureInfo_v3(Id stream, int* status, size_t* id, Id* graph, Ptr* nodes,
                                 Ptr* edges, size_t* count) {
  TRY(resolve_stream(stream));
  TRY(ob_cuStreamIsCapturing(stream, status));
  // One handle stands for the last nodes, with a plain edge. Any call that takes a node is lacking.
  static uint64_t last_node = ++state.last_id, plain_edge = 0;
  give(nodes, &last_node), give(edges, &plain_edge), give(count, *status != 0);
  give(graph, capture_of(stream));
  return give(id, capture_of(stream));
}

int ob_cuStreamGetCaptureInfo_v2(Id stream, int* status, size_t* id, Id* graph, Ptr* nodes,
                                 size_t* count) {
  return ob_cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, nullptr, count);
}

int ob_cuStreamGetCaptureInfo(Id stream, int* status, size_t* id) {
  return ob_cuStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr);
}

int ob_cuThreadExchangeStreamCaptureMode(int* mode) {
  if (*mode < 0 || *mode > kRelaxed) return kInvalidValue;
  return std::swap(*mode, this_thread().capture_mode), 0;
}
