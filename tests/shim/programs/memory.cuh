// Fills, copies between GPUs, and the stream-ordered allocator.
#include "common.cuh"

void fills() {
  using Bytes = std::vector<char>;
  char* x = there(Bytes(12, 1));
  OK(cudaMemset2D(x + 1, 4, 7, 2, 3));
  OK(cudaMemset2DAsync(x + 4, 4, 0x109, 1, 2));
  EXPECT(here(x, 12) == (Bytes{1, 7, 7, 1, 9, 7, 7, 1, 9, 7, 7, 1}));
  EXPECT(cudaMemset2D(x, 4, 0, 1, 4) == cudaErrorInvalidValue &&
         cudaMemset2D(x, 2, 0, 3, 2) == cudaErrorInvalidValue);
  OK(cudaMemset3D(make_cudaPitchedPtr(x, 2, 2, 3), 5, make_cudaExtent(1, 2, 2)));
  EXPECT(here(x, 12) == (Bytes{5, 7, 5, 1, 9, 7, 5, 1, 5, 7, 7, 1}));
  Bytes back(4);
  cudaMemcpy3DParms copy{};
  copy.srcPtr = make_cudaPitchedPtr(x, 2, 2, 3), copy.srcPos = make_cudaPos(1, 1, 0);
  copy.dstPtr = make_cudaPitchedPtr(back.data(), 1, 1, 2), copy.extent = make_cudaExtent(1, 2, 2);
  copy.kind = cudaMemcpyDeviceToHost;
  EXPECT(!cudaMemcpy3D(&copy) && back == (Bytes{1, 7, 7, 1}));
  EXPECT(cudaCreateChannelDesc(8, 7, 6, 5, cudaChannelFormatKindFloat).w == 5);
}

void peers() {
  int last, can;
  OK(cudaGetDeviceCount(&last));
  OK(cudaSetDevice(--last));
  float *far = there({0, 0}), *pooled;
  const cudaStream_t far_stream = new_stream();
  OK(cudaMallocAsync(&pooled, 8, 0) + cudaSetDevice(0));
  float* near = there({1, 2});
  add<<<1, 2>>>(near, near, 2);
  OK(cudaSetDevice(last) + cudaMemcpyPeer(far, last, near, 0, 8));  // It comes after that kernel.
  EXPECT(here(far, 2) == (Floats{2, 4}));
  OK(cudaSetDevice(0));
  const cudaStream_t stream = new_stream();
  add<<<1, 2, 0, stream>>>(near, near, 2);
  OK(cudaMemcpyPeerAsync(pooled, last, near, 0, 8, stream));
  const cudaEvent_t copied = recorded(stream);
  OK(cudaSetDevice(last) + cudaStreamWaitEvent(far_stream, copied));
  add<<<1, 2, 0, far_stream>>>(far, pooled, 2);
  OK(cudaStreamSynchronize(far_stream));
  EXPECT(waits_in([&] { OK(cudaStreamSynchronize(stream) + cudaEventQuery(copied)); }) == 0);
  EXPECT(here(far, 2) == (Floats{6, 12}));
  cudaMemcpy3DPeerParms copy{};
  copy.srcPtr = make_cudaPitchedPtr(far + 1, 4, 4, 1), copy.srcDevice = last;
  copy.dstPtr = make_cudaPitchedPtr(near, 4, 4, 1), copy.extent = make_cudaExtent(4, 1, 1);
  EXPECT(!cudaMemcpy3DPeer(&copy) && here(near, 2) == (Floats{12, 8}));
  EXPECT(cudaMemcpyPeer(far, 99, near, 0, 8) == cudaErrorInvalidDevice);
  OK(cudaDeviceCanAccessPeer(&can, last, 0));
  EXPECT(!can || (!cudaDeviceEnablePeerAccess(0, 0) &&
                  cudaDeviceEnablePeerAccess(0, 0) == cudaErrorPeerAccessAlreadyEnabled));
}

void pools() {
  float *sum = there({0}), *one = there({1}), *block, *other;
  const cudaStream_t stream = new_stream();
  const auto step = [&] {
    OK(cudaMallocAsync(&block, 4, stream) +
       cudaMemcpyAsync(block, one, 4, cudaMemcpyDefault, stream));
    add<<<1, 1, 0, stream>>>(sum, block, 1);
    OK(cudaFreeAsync(block, stream));
  };
  step();
  EXPECT(waits_in([&] {
           for (int n = 0; n < 9; ++n) step();
         }) == 0);
  EXPECT(cudaFreeAsync(block, stream) == cudaErrorInvalidValue && cudaMemset(block, 0, 4));
  // Another stream must not get a block that this one may still be using.
  const cudaStream_t side = new_stream();
  EXPECT(waits_in([&] { OK(cudaMallocAsync(&other, 4, side)); }) == 1 &&
         !cudaFreeAsync(other, side));
  OK(cudaDeviceSynchronize());
  cudaMemPool_t pool;
  size_t used = 1;
  int reuses[] = {0, 77};
  OK(cudaDeviceGetDefaultMemPool(&pool, 0));
  OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
  OK(cudaMemPoolGetAttribute(pool, cudaMemPoolReuseAllowOpportunistic, reuses));
  EXPECT(used == 0 && reuses[0] == 1 && reuses[1] == 77 && here(sum, 1)[0] == 10);
  EXPECT(cudaMallocAsync(&block, 1ul << 44, stream) == cudaErrorMemoryAllocation);
}
