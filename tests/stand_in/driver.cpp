// The driver's calls that the shim's server makes, by way of the runtime's.
#include <cuda.h>

#include <cstring>

#include "state.h"

using namespace stand_in;

namespace {

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

cudaDeviceProp properties_of(CUdevice device) {
  cudaDeviceProp found;
  return cudaGetDeviceProperties(&found, device), found;
}

}  // namespace

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return strncpy(name, properties_of(device).name, size), CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return *uuid = properties_of(device).uuid, CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return *size = kMemoryBytes, CUDA_SUCCESS; }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return CUresult(cudaDeviceCanAccessPeer(can, device, peer));
}

// A primary context's handle is its device's number, plus one.
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = CUcontext(uintptr_t(device) + 1), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  const uintptr_t device = uintptr_t(context) - 1;
  return device < 2 ? CUresult(cudaSetDevice(device)) : CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() { return CUresult(cudaDeviceSynchronize()); }
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return CUresult(cudaDeviceGetStreamPriorityRange(least, greatest));
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return CUresult(cudaMalloc(reinterpret_cast<void**>(address), size));
}
CUresult cuMemFree(CUdeviceptr address) { return CUresult(cudaFree(pointer(address))); }
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream) {
  return cuMemAlloc(address, size);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return CUresult(cudaMemcpyAsync(pointer(to), pointer(from), size, cudaMemcpyDefault, stream));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return cuMemcpyDtoDAsync(to, CUdeviceptr(from), size, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyDtoDAsync(CUdeviceptr(to), from, size, stream);
}
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* c, CUstream stream) {
  return CUresult(cudaMemcpy2DAsync(c->dstHost ?: pointer(c->dstDevice), c->dstPitch,
                                    c->srcHost ?: pointer(c->srcDevice), c->srcPitch,
                                    c->WidthInBytes, c->Height, cudaMemcpyDefault, stream));
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return CUresult(cudaMemsetAsync(pointer(to), value, size, stream));
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return CUresult(cudaStreamCreateWithPriority(stream, flags, priority));
}
CUresult cuStreamSynchronize(CUstream stream) { return CUresult(cudaStreamSynchronize(stream)); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return CUresult(cudaStreamWaitEvent(stream, event, flags));
}
CUresult cuEventCreate(CUevent* event, unsigned) { return CUresult(cudaEventCreate(event)); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return CUresult(cudaEventRecord(event, stream));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return CUresult(cudaStreamBeginCapture(stream, cudaStreamCaptureMode(mode)));
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return CUresult(cudaStreamEndCapture(stream, graph));
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(
      cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return CUresult(cudaGraphGetNodes(graph, nodes, count));
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long flags) {
  return CUresult(cudaGraphInstantiateWithFlags(ready, graph, flags));
}
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  return CUresult(cudaGraphLaunch(ready, stream));
}
