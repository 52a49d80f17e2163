/* The shim's benchmark, on the driver's API: it prints the seconds of each case that is named. */
#include <cublas_v2.h>
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define OK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), exit(1)) : (void)0)
enum { kLaunches = 10000, kBytes = 256 << 20, kSide = 4096, kProducts = 20 };

static CUfunction nothing, nap, add;
static CUdeviceptr there;
static char* here;
static cublasHandle_t blas;

static void run(const char* name) {
  int microseconds = 10;
  void* arguments[] = {&microseconds};
  int count = 0;
  void* operands[] = {&there, &there, &count};
  const float one = 1, zero = 0, *a = (float*)there;
  if (!strcmp(name, "upload")) OK(cuMemcpyHtoDAsync(there, here, kBytes, 0));
  if (!strcmp(name, "download")) OK(cuMemcpyDtoHAsync(here, there, kBytes, 0));
  for (int n = 0; n < kLaunches && !strcmp(name, "empty"); ++n)
    OK(cuLaunchKernel(nothing, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0));
  for (int n = 0; n < kLaunches && !strcmp(name, "arguments"); ++n, --count)
    OK(cuLaunchKernel(add, 1 + n % 4, 1, 1, 1, 1, 1, 0, 0, operands, 0));
  for (int n = 0; n < kLaunches && !strcmp(name, "short"); ++n)
    OK(cuLaunchKernel(nap, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0));
  for (int n = 0; n < kProducts && !strcmp(name, "products"); ++n) {
    if (!blas) OK(cublasCreate(&blas));
    OK(cublasSgemm(blas, 0, 0, kSide, kSide, kSide, &one, a, kSide, a, kSide, &zero,
                   (float*)there + kSide * kSide, kSide));
  }
  OK(cuCtxSynchronize());
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char** names) {
  CUcontext context;
  CUmodule module;
  OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, names[1]) || cuMemAlloc(&there, kBytes));
  OK(cuModuleGetFunction(&nothing, module, "nothing") || cuModuleGetFunction(&nap, module, "nap"));
  OK(cuModuleGetFunction(&add, module, "add"));
  here = memset(malloc(kBytes), 1, kBytes);
  for (int n = 2; n < count; ++n) {
    run(names[n]);
    const double start = now();
    run(names[n]);
    printf("%f\n", now() - start);
  }
}
