// The stand-in driver's captures and graphs. A graph is a list of work, in the order of its
// capture.
#include <cuda.h>

#include <map>
#include <set>
#include <vector>

#include "fake.h"

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  CUstream origin;
  std::set<CUstream> unjoined;
  bool is_spoiled = false;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

std::map<CUstream, CUgraph> captures;
std::map<CUevent, CUstream> captured_events;

}  // namespace

bool fake_is_capturing(CUstream stream) { return captures.count(stream); }

int fake_capture(std::function<void()> job, CUstream stream) {
  if (captures[stream]->is_spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return captures[stream]->work.push_back(std::move(job)), 0;
}

int fake_spoil(CUstream stream) {
  return captures[stream]->is_spoiled = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

bool fake_capture_event(CUevent event, CUstream stream) {
  captured_events.erase(event);
  return captures.count(stream) && (captured_events[event] = stream);
}

bool fake_join(CUstream stream, CUevent event) {
  if (!captured_events.count(event) || !captures.count(captured_events[event])) return false;
  const CUgraph graph = captures[stream] = captures[captured_events[event]];
  stream == graph->origin ? void(graph->unjoined.erase(captured_events[event]))
                          : void(graph->unjoined.insert(stream));
  return true;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return captures[stream] = new CUgraph_st{{}, stream}, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = CUstreamCaptureStatus(captures.count(stream) ? 1 + captures[stream]->is_spoiled : 0);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* made) {
  const CUgraph graph = *made = captures.at(stream);
  if (stream != graph->origin) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  for (auto each = captures.begin(); each != captures.end();)
    each = each->second == graph ? captures.erase(each) : std::next(each);
  if (graph->is_spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return graph->unjoined.empty() ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode*, size_t* count) {
  return *count = graph->work.size(), CUDA_SUCCESS;
}
CUresult cuGraphClone(CUgraph* copy, CUgraph graph) {
  return *copy = new CUgraph_st(*graph), CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  return *ready = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate(CUgraphExec ready, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  const bool is_alike = ready->work.size() == graph->work.size();
  *info = {is_alike ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
  if (is_alike) ready->work = graph->work;
  return is_alike ? CUDA_SUCCESS : CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  for (const auto& job : ready->work)
    if (const int error = fake_queue(job, stream)) return CUresult(error);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return delete ready, CUDA_SUCCESS; }
