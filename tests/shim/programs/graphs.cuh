// Stream capture and graphs.
#include <cublas_v2.h>

#include "common.cuh"

template <typename Action>
cudaGraph_t captured(cudaStream_t stream, const Action& action) {
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  return action(), OK(cudaStreamEndCapture(stream, &graph)), graph;
}

cudaStreamCaptureStatus status_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  return OK(cudaStreamIsCapturing(stream, &status)), status;
}

void graphs() {
  float *x = there({0}), *one = there({1}), *ten = there({10}), unit = 1;
  const cudaStream_t stream = new_stream(), side = new_stream();
  cublasHandle_t blas;
  OK(cublasCreate(&blas) + cublasSetStream(blas, stream));
  const auto adding = [&](float* step) {
    return captured(stream, [&] {
      add<<<1, 1, 0, stream>>>(x, step, 1);
      EXPECT(status_of(stream) && !status_of(side));
      OK(cudaStreamWaitEvent(side, recorded(stream)));
      EXPECT(status_of(side));
      add<<<1, 1, 0, side>>>(x, step, 1);
      OK(cudaStreamWaitEvent(stream, recorded(side)));
    });
  };
  cudaGraphExec_t ready;
  cudaGraph_t graph = adding(one);
  size_t nodes;
  EXPECT(!cudaGraphGetNodes(graph, nullptr, &nodes) && nodes == 2 && !status_of(side));
  OK(cudaGraphInstantiate(&ready, graph, 0) + cudaGraphDestroy(graph));
  EXPECT(here(x, 1)[0] == 0);
  EXPECT(waits_in([&] { OK(cudaGraphLaunch(ready, stream) + cudaGraphLaunch(ready, stream)); }) ==
         0);
  cudaGraphExecUpdateResultInfo info;
  EXPECT(!cudaGraphExecUpdate(ready, adding(ten), &info) && !info.result);
  OK(cudaGraphLaunch(ready, stream) + cudaStreamSynchronize(stream));
  EXPECT(here(x, 1)[0] == 24);
  graph = captured(stream, [&] { OK(cudaMemsetAsync(x, 0, 4, stream)); });
  EXPECT(cudaGraphExecUpdate(ready, graph, &info) == cudaErrorGraphExecUpdateFailure &&
         info.result == cudaGraphExecUpdateErrorTopologyChanged && cudaGetLastError());
  graph = captured(stream, [&] {
    float* scratch;
    OK(cudaMallocAsync(&scratch, 4, stream));
    OK(cudaMemcpyAsync(scratch, ten, 4, cudaMemcpyDeviceToDevice, stream));
    OK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &unit, scratch, 1, ten, 1, &unit, x,
                   1));
    OK(cudaFreeAsync(scratch, stream));
  });
  OK(cudaGraphExecDestroy(ready) + cudaGraphInstantiate(&ready, graph, 0));
  OK(cudaGraphLaunch(ready, stream) + cudaGraphLaunch(ready, stream) + cudaDeviceSynchronize());
  EXPECT(here(x, 1)[0] == 224);
}

// The host's memory is read and written at each launch, and not at the capture.
void graphs_with_copies() {
  float *x = there({0}), *pinned;
  OK(cudaMallocHost(&pinned, 16));
  const cudaStream_t stream = new_stream();
  const auto doubling = [&](float* own) {
    return captured(stream, [&] {
      OK(cudaMemcpyAsync(x, own, 4, cudaMemcpyHostToDevice, stream));
      add<<<1, 1, 0, stream>>>(x, x, 1);
      OK(cudaMemcpyAsync(own + 1, x, 4, cudaMemcpyDeviceToHost, stream));
    });
  };
  pinned[0] = pinned[1] = -1;
  cudaGraph_t graph = doubling(pinned), clone;
  cudaGraphExec_t ready;
  OK(cudaGraphClone(&clone, graph) + cudaGraphDestroy(graph));
  OK(cudaGraphInstantiate(&ready, clone, 0) + cudaGraphDestroy(clone));
  EXPECT(pinned[1] == -1);
  for (const float value : {3, 4}) {
    const cudaStream_t other = new_stream();
    pinned[0] = value;
    OK(cudaGraphLaunch(ready, other) + cudaStreamSynchronize(other));
    EXPECT(pinned[1] == 2 * value);
  }
  cudaGraphExecUpdateResultInfo info;
  OK(cudaGraphExecUpdate(ready, doubling(pinned + 2), &info));
  pinned[2] = 7;
  OK(cudaGraphLaunch(ready, stream) + cudaStreamSynchronize(stream));
  EXPECT(pinned[1] == 8 && pinned[3] == 14);
}

// A mistake ends the capture, and harms nothing else.
void spoiled_captures() {
  float *x = there({0}), *one = there({1});
  const cudaStream_t stream = new_stream(), side = new_stream();
  cudaGraph_t graph;
  EXPECT(cudaStreamEndCapture(stream, &graph) == cudaErrorIllegalState);
  EXPECT(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal) ==
         cudaErrorStreamCaptureUnsupported);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  EXPECT(cudaStreamSynchronize(stream) == cudaErrorStreamCaptureUnsupported && cudaGetLastError());
  add<<<1, 1, 0, stream>>>(x, one, 1);
  EXPECT(cudaGetLastError() == cudaErrorStreamCaptureInvalidated &&
         status_of(stream) == cudaStreamCaptureStatusInvalidated);
  EXPECT(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated && !graph);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaStreamWaitEvent(side, recorded(stream)));
  add<<<1, 1, 0, side>>>(x, one, 1);
  EXPECT(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureUnjoined &&
         cudaGetLastError());
  add<<<1, 1, 0, stream>>>(x, one, 1);
  EXPECT(!cudaStreamSynchronize(stream) && here(x, 1)[0] == 1);
}
