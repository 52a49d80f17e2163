// Streams, events and graphs. Work is done as it is queued, so there is never anything to wait for.
#include <chrono>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "state.h"

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace stand_in {
namespace {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  cudaGraph_t graph = new CUgraph_st;
  bool is_spoiled = false;
};

// Several streams share a capture, once they have waited for its events.
auto& captures = *new std::map<cudaStream_t, std::shared_ptr<Capture>>;
std::atomic<bool> is_capturing{false};  // Spares an ordinary launch the lock.
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

std::shared_ptr<Capture> capture_of(cudaStream_t stream) {
  if (!is_capturing) return nullptr;
  const Lock lock(mutex);
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

cudaError_t spoil(Capture& capture) {
  capture.is_spoiled = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t synchronize() {
  ++panel().synchronizations;
  return enter_outside_capture();
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  if (const cudaError_t error = enter()) return error;
  if (const auto capture = capture_of(stream)) {
    if (capture->is_spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    const Lock lock(mutex);
    capture->graph->work.push_back(std::move(work));
    return cudaSuccess;
  }
  panel().launches.fetch_add(1, std::memory_order_relaxed);
  if (work) work();
  return cudaSuccess;
}

cudaError_t enter_outside_capture() {
  if (is_capturing && thread_mode != cudaStreamCaptureModeRelaxed) {
    const Lock lock(mutex);
    for (const auto& [stream, capture] : captures) {
      if (capture->mode != cudaStreamCaptureModeRelaxed) return spoil(*capture);
    }
  }
  return enter();
}

}  // namespace stand_in

using namespace stand_in;

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
  std::weak_ptr<Capture> capture;
};

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return *stream = new_handle<cudaStream_t>(), enter();
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto capture = capture_of(stream);
  return capture ? spoil(*capture) : synchronize();
}
cudaError_t cudaDeviceSynchronize() { return synchronize(); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, enter(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {std::chrono::steady_clock::now(), capture_of(stream)};
  return enter();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t) { return enter_outside_capture(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return enter_outside_capture(); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return enter();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Lock lock(mutex);
  if (const auto capture = event->capture.lock()) captures[stream] = capture;
  return enter();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  const Lock lock(mutex);
  if (!stream || capture_of(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  captures[stream] = std::make_shared<Capture>(Capture{++last_id, mode});
  is_capturing = true;
  return enter();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Lock lock(mutex);
  const auto capture = capture_of(stream);
  if (!capture) return fail(cudaErrorIllegalState);
  std::erase_if(captures, [&](const auto& entry) { return entry.second == capture; });
  is_capturing = !captures.empty();
  *graph = capture->is_spoiled ? nullptr : capture->graph;
  return capture->is_spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const auto capture = capture_of(stream);
  *status = !capture              ? cudaStreamCaptureStatusNone
            : capture->is_spoiled ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture->graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->work.size(), cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  *ready = new CUgraphExec_st{*graph};
  std::erase_if((*ready)->work, [](const auto& work) { return !work; });  // Kernels do nothing.
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(ready, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  if (is_recording()) record("graph", {});
  ++panel().graph_launches;
  return enqueue(stream, [graph] {
    for (const auto& work : graph->work) work();
  });
}
