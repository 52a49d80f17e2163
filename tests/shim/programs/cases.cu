// Ordinary CUDA, which must hold on the stand-in and on a real GPU. Its argument names a case.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>

#include <map>
#include <string>
#include <thread>

#include "common.cuh"
#include "graphs.cuh"
#include "memory.cuh"
#include "waits.cuh"

void kernels() {
  float *x = there({1, 2, 3}), two = 2, back = 0;
  OK(cudaMemcpyToSymbol(factor, &two, 4));
  shift<<<1, 3>>>(1, Shift{2, 0.5, 4}, x);
  EXPECT(here(x, 3) == (Floats{11, 12, 13}));
  OK(cudaMemcpyFromSymbol(&back, factor, 4));
  EXPECT(back == 2 && cudaMemcpyToSymbol(factor, &two, 4, 4) == cudaErrorInvalidValue &&
         cudaGetLastError());
  nothing<<<1, 5000>>>();
  EXPECT(cudaPeekAtLastError() && cudaGetLastError() && !cudaGetLastError());
  nothing<<<1, 1, 60 << 10>>>();
  EXPECT(cudaGetLastError());
  OK(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, 60 << 10));
  cudaLaunchConfig_t config{1, 1, 60 << 10};
  OK(cudaLaunchKernelEx(&config, nothing));
  int grid, block;
  OK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, add));
  EXPECT(block >= 32 && block <= 1024);
  greet<<<1, 1>>>();
  OK(cudaDeviceSynchronize());
}

void ten_thousand_launches() {
  float *x = there({0}), *one = there({1});
  add<<<1, 1>>>(x, one, 1);
  const long before = waits();
  for (int n = 0; n < 10000; ++n) add<<<1, 1>>>(x, one, 1), OK(cudaGetLastError());
  OK(cudaDeviceSynchronize());
  EXPECT(waits() == before + 1 && here(x, 1)[0] == 10001);
}

void memory() {
  Floats large(3'000'001);
  for (size_t n = 0; n < large.size(); ++n) large[n] = n;
  float *x = there(large), *pinned, *grid, *other;
  EXPECT(here(x, large.size()) == large);
  size_t pitch;
  OK(cudaMallocPitch(&grid, &pitch, 8, 200'000));
  OK(cudaMemcpy2D(grid, pitch, large.data(), 40, 8, 200'000, cudaMemcpyHostToDevice));
  OK(cudaMemcpy2D(x, 8, grid, pitch, 8, 200'000, cudaMemcpyDeviceToDevice));
  EXPECT(here(x + 399'997, 3) == (Floats{1'999'981, 1'999'990, 1'999'991}));
  OK(cudaMallocHost(&pinned, 32));
  OK(cudaMemset(x + 1, 0, 4));
  OK(cudaMemcpy2DAsync(pinned, 8, x, 4, 4, 3, cudaMemcpyDeviceToHost));
  OK(cudaMemcpyAsync(x + 7, pinned + 4, 4,
                     cudaMemcpyHostToDevice));  // It must see what was downloaded.
  EXPECT(here(x + 7, 1)[0] == 10 && pinned[2] == 0);
  cudaPointerAttributes seen;
  EXPECT(!cudaPointerGetAttributes(&seen, x + 5) && seen.type == cudaMemoryTypeDevice);
  EXPECT(!cudaPointerGetAttributes(&seen, &seen) && seen.type == cudaMemoryTypeUnregistered);
  EXPECT(cudaMemcpy(x + 3'000'000, pinned, 8, cudaMemcpyHostToDevice) == cudaErrorInvalidValue);
  EXPECT(cudaMalloc(&other, 1ul << 44) == cudaErrorMemoryAllocation);
  EXPECT(!cudaFree(x) && cudaFree(x) == cudaErrorInvalidValue && !cudaFree(nullptr) &&
         !cudaFreeHost(pinned));
}

void work_on(int device) {
  OK(cudaSetDevice(device));
  float *x = there({float(device)}), *one = there({1}), ms;
  cudaStream_t stream;
  cudaEvent_t start, end;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) + cudaEventCreate(&start) +
     cudaEventCreate(&end));
  OK(cudaEventRecord(start));
  for (int n = 0; n < 300; ++n) add<<<1, 1>>>(x, one, 1);
  OK(cudaEventRecord(end));
  OK(cudaStreamWaitEvent(stream, end));
  add<<<1, 1, 0, stream>>>(x, x, 1);
  OK(cudaStreamSynchronize(stream));
  EXPECT(!cudaEventElapsedTime(&ms, start, end) && ms > 0 && here(x, 1)[0] == 600 + 2 * device);
  OK(cudaStreamDestroy(stream) + cudaEventDestroy(end));
}

void threads() {
  int count;
  OK(cudaGetDeviceCount(&count));
  std::thread other(work_on, count - 1);
  work_on(0);
  other.join();
}

void a_crash_lasts_until_a_reset() {
  float* x = there({1});
  crash<<<1, 1>>>();
  EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress &&
         cudaMemcpy(&x, x, 4, cudaMemcpyDeviceToHost));
  EXPECT(std::string(cudaGetErrorName(cudaGetLastError())) == "cudaErrorIllegalAddress");
}

void properties() {
  cudaDeviceProp p;
  OK(cudaGetDeviceProperties(&p, 0));
  const std::pair<size_t, cudaDeviceAttr> fields[] = {
      {p.sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock},
      {p.maxGridSize[2], cudaDevAttrMaxGridDimZ},
      {p.minor, cudaDevAttrComputeCapabilityMinor},
      {p.multiProcessorCount, cudaDevAttrMultiProcessorCount},
      {p.maxTexture3DAlt[0], cudaDevAttrMaxTexture3DWidthAlt},
      {p.surfaceAlignment, cudaDevAttrSurfaceAlignment},
      {p.l2CacheSize, cudaDevAttrL2CacheSize},
      {p.maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor},
      {p.sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin},
      {p.reservedSharedMemPerBlock, cudaDevAttrReservedSharedMemoryPerBlock},
      {p.gpuPciSubsystemID, cudaDevAttrGpuPciSubsystemId}};
  for (const auto& [field, attribute] : fields) {
    int value;
    EXPECT(!cudaDeviceGetAttribute(&value, attribute, 0) && int(field) == value);
  }
  EXPECT(p.name[0] && p.totalGlobalMem > 1 << 30 && !p.managedMemory &&
         cudaSetDevice(99) == cudaErrorInvalidDevice);
}

void blas() {
  const auto N = CUBLAS_OP_N;
  cublasHandle_t handle;
  float *a = there({1, 2, 3, 4}), *c = there({1, 1, 1, 1}), *scalars = there({2, 0}), one = 1, dot,
        rows[] = {5, -1, 6, -1};
  OK(cublasCreate(&handle));
  EXPECT(cublasSgemm(handle, N, N, 2, 2, 2, &one, a, 1, a, 2, &one, c, 2) ==
         CUBLAS_STATUS_INVALID_VALUE);
  long before = 0;
  for (float alpha = 1; alpha <= 3; ++alpha) {
    OK(cublasSgemm(handle, N, N, 2, 2, 2, &alpha, a, 2, a, 2, &one, c, 2));
    before = before ? before : waits();
  }
  EXPECT(waits() == before && here(c, 4) == (Floats{43, 61, 91, 133}));
  OK(cublasSetVector(2, 4, rows, 2, c, 1));
  EXPECT(!cublasSdot(handle, 2, a, 1, c, 1, &dot) && dot == 17);
  double *wide = there<double>({3}), half = 0.5;
  OK(cublasGemmEx(handle, N, N, 1, 1, 1, &half, there<double>({3}), CUDA_R_64F, 1,
                  there<double>({4}), CUDA_R_64F, 1, &half, wide, CUDA_R_64F, 1, CUBLAS_COMPUTE_64F,
                  CUBLAS_GEMM_DEFAULT));
  EXPECT(here(wide, 1)[0] == 7.5);
  OK(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE));
  OK(cublasSgemm(handle, CUBLAS_OP_T, N, 2, 2, 2, scalars, a, 2, a, 2, scalars + 1, c, 2));
  OK(cublasSdot(handle, 4, a, 1, c, 1, scalars));
  EXPECT(here(scalars, 1)[0] == 320 && !cublasDestroy(handle));
}

void blas_lt() {
  cublasLtHandle_t handle;
  float *a = there({1, 2, 3, 4}), *d = there({0, 0, 0, 0}),
        *biases[] = {there({1, 2}), there({100, 200})}, one = 1, zero = 0;
  OK(cublasLtCreate(&handle));
  long before = 0;
  for (float* bias : biases) {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayoutOpaque_t square;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t best;
    int epilogue = CUBLASLT_EPILOGUE_BIAS, found;
    int64_t ld;
    OK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) +
       cublasLtMatmulPreferenceCreate(&preference));
    OK(cublasLtMatrixLayoutInit(&square, CUDA_R_32F, 2, 2, 2));
    EXPECT(!cublasLtMatrixLayoutGetAttribute(&square, CUBLASLT_MATRIX_LAYOUT_LD, &ld, 8, nullptr) &&
           ld == 2);
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, 8));
    EXPECT(!cublasLtMatmulAlgoGetHeuristic(handle, operation, &square, &square, &square, &square,
                                           preference, 1, &best, &found) &&
           found);
    OK(cublasLtMatmul(handle, operation, &one, a, &square, a, &square, &zero, d, &square, d,
                      &square, &best.algo, nullptr, 0, 0));
    OK(cublasLtMatmulDescDestroy(operation) + cublasLtMatmulPreferenceDestroy(preference));
    before = before ? before : waits();
  }
  EXPECT(waits() == before && here(d, 4) == (Floats{107, 210, 115, 222}));
}

void special_launches() {
  float *x = there({0}), *one = there({1});
  int count = 1, major;
  void* arguments[] = {&x, &one, &count};
  EXPECT(cudaLaunchCooperativeKernel(add, 1020, 1024, arguments) ==
             cudaErrorCooperativeLaunchTooLarge &&
         cudaGetLastError());
  OK(cudaLaunchCooperativeKernel(add, 2, 1, arguments));
  EXPECT(waits_in([&] { OK(cudaLaunchCooperativeKernel(add, 2, 1, arguments)); }) == 0);
  EXPECT(here(x, 1)[0] == 2 &&
         !cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major < 9) return;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t odd{3, 1, 0, 0, &cluster, 1}, even{4, 1, 0, 0, &cluster, 1};
  EXPECT(cudaLaunchKernelEx(&odd, add, x, one, 1) && !cudaLaunchKernelEx(&even, add, x, one, 1));
  EXPECT(here(x, 1)[0] == 3);
}

// Only the stand-in's maps can be read.
void tensor_maps() {
  decltype(&cuTensorMapEncodeTiled) encode;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, 0));
  const cuuint64_t sizes[] = {64, 32}, strides[] = {256};
  const cuuint32_t box[] = {16, 8}, steps[] = {1, 2};
  for (float* x : {there({0}), there({0})}) {
    CUtensorMap map;
    OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, x, sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA));
    const CUtensorMap expected{{7, 2, uintptr_t(x), 64, 32, 256, 16, 8, 1, 2, 0, 3, 2, 1}};
    EXPECT(!memcmp(&map, &expected, sizeof map));
  }
}

void what_is_lacking() {
  float* x;
  cublasHandle_t handle;
  for (int n = 0; n < 2; ++n)
    EXPECT(cudaMallocManaged(&x, 4) == cudaErrorNotSupported &&
           cudaGetLastError() == cudaErrorNotSupported);
  EXPECT(!cublasCreate(&handle) &&
         cublasSswap(handle, 0, x, 1, x, 1) == CUBLAS_STATUS_NOT_SUPPORTED);
  OK(cudaMallocHost(&x, 4));
  add<<<1, 1>>>(x, x, 1);
  EXPECT(cudaGetLastError() == cudaErrorNotSupported);
}

// Only the stand-in refuses this kernel.
void a_queued_failure() {
  float *x = there({1}), value;
  refused<<<1, 1>>>();
  add<<<1, 1>>>(x, x, 1);
  EXPECT(cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost) == cudaErrorLaunchOutOfResources &&
         cudaMalloc(&x, 4));
  OK(cudaDeviceReset());
  EXPECT(cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost) == cudaErrorInvalidValue &&
         cudaGetLastError());
  add<<<1, 1>>>(x = there({2}), there({3}), 1);
  EXPECT(here(x, 1)[0] == 5);
  crash<<<1, 1>>>();  // Nobody waits for it.
}

void a_long_kernel() {
  nap<<<1, 1>>>(11'000'000);
  puts("started"), fflush(stdout);
  puts(cudaGetErrorName(cudaDeviceSynchronize()));
}

#define CASE(name) {#name, name}
int main(int, char** arguments) {
  std::map<std::string, void (*)()>{CASE(kernels),
                                    CASE(ten_thousand_launches),
                                    CASE(memory),
                                    CASE(threads),
                                    CASE(a_crash_lasts_until_a_reset),
                                    CASE(properties),
                                    CASE(blas),
                                    CASE(blas_lt),
                                    CASE(what_is_lacking),
                                    CASE(a_queued_failure),
                                    CASE(a_long_kernel),
                                    CASE(graphs),
                                    CASE(graphs_with_copies),
                                    CASE(spoiled_captures),
                                    CASE(fills),
                                    CASE(peers),
                                    CASE(pools),
                                    CASE(synchronizing),
                                    CASE(polling),
                                    CASE(special_launches),
                                    CASE(tensor_maps)}
      .at(arguments[1])();
}
