// What the cases share.
#pragma once

#include <dlfcn.h>

#include <vector>

#include "kernels.cu"

#define EXPECT(condition) \
  ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) EXPECT(int(call) == 0)
using Floats = std::vector<float>;

long waits() { return reinterpret_cast<long (*)()>(dlsym(RTLD_DEFAULT, "outboard_shim_waits"))(); }

template <typename T = float>
T* there(const std::vector<T>& values) {
  T* address;
  OK(cudaMalloc(&address, sizeof(T) * values.size()));
  OK(cudaMemcpy(address, values.data(), sizeof(T) * values.size(), cudaMemcpyHostToDevice));
  return address;
}

template <typename T>
std::vector<T> here(const T* address, size_t count) {
  std::vector<T> values(count);
  OK(cudaMemcpy(values.data(), address, sizeof(T) * count, cudaMemcpyDefault));
  return values;
}

template <typename Action>
long waits_in(const Action& action) {
  const long before = waits();
  return action(), waits() - before;
}

cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream;
  return OK(cudaStreamCreateWithFlags(&stream, flags)), stream;
}

cudaEvent_t recorded(cudaStream_t stream) {
  cudaEvent_t event;
  return OK(cudaEventCreate(&event) + cudaEventRecord(event, stream)), event;
}
