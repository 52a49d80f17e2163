// Which synchronizations and queries wait.
#include "common.cuh"

void synchronizing() {
  float *x = there({0}), *sum = there({0}), value;
  const cudaStream_t stream = new_stream(), side = new_stream(), blocking = new_stream(0);
  const auto upload = [&](cudaStream_t on) {
    OK(cudaMemcpyAsync(x, &value, 4, cudaMemcpyHostToDevice, on));
  };
  const auto waits_for = [](cudaStream_t on) {
    return waits_in([&] { OK(cudaStreamSynchronize(on)); });
  };
  for (value = 1; value <= 3; ++value) {
    upload(side);
    EXPECT(waits_for(side) == 0);
    add<<<1, 1, 0, stream>>>(sum, x, 1);
    EXPECT(waits_for(side) == 0 && waits_for(stream) == 1 && waits_for(stream) == 0);
  }
  EXPECT(here(sum, 1)[0] == 6);
  nothing<<<1, 1, 0, stream>>>();
  there({0}), upload(stream);  // To allocate waits, but not for the kernel.
  EXPECT(waits_for(stream) == 1);
  OK(cudaMemsetAsync(x, 0, 4, stream));
  EXPECT(waits_for(stream) == 1);
  nothing<<<1, 1, 0, side>>>();
  OK(cudaStreamWaitEvent(stream, recorded(side)));
  EXPECT(waits_for(stream) == 1);
  nothing<<<1, 1>>>(), upload(blocking);
  EXPECT(waits_for(stream) == 0 && waits_for(blocking) == 1);
  nothing<<<1, 1, 0, blocking>>>();
  EXPECT(waits_for(0) == 1);
  // This upload stands behind one on the legacy stream, and that behind a kernel.
  const cudaStream_t second = new_stream(0);
  nothing<<<1, 1, 0, blocking>>>(), upload(0), upload(second);
  EXPECT(waits_for(second) == 1);
  crash<<<1, 1, 0, stream>>>();
  for (const cudaStream_t on : {stream, stream, side})
    EXPECT(cudaStreamSynchronize(on) == cudaErrorIllegalAddress);
}

void polling() {
  float *x = there({0}), *one = there({1});
  const cudaStream_t stream = new_stream();
  const auto work = [&] { return add<<<1, 1, 0, stream>>>(x, one, 1), recorded(stream); };
  const auto poll = [](cudaEvent_t event) {
    cudaError_t status;
    while ((status = cudaEventQuery(event)) == cudaErrorNotReady);
    return status;
  };
  const cudaEvent_t first = work(), second = work();
  EXPECT(waits_in(
             [&] { OK(poll(second) + cudaEventQuery(first) + cudaEventSynchronize(first)); }) == 0);
  EXPECT(here(x, 1)[0] == 2);
  // Whatever way the program learns that work is done, a query agrees.
  cudaEvent_t event = work();
  OK(cudaStreamSynchronize(stream) + cudaEventQuery(event));
  event = work();
  OK(cudaDeviceSynchronize() + cudaEventQuery(event));
  const cudaStream_t blocking = new_stream(0);
  nothing<<<1, 1, 0, blocking>>>();
  event = recorded(blocking), here(x, 1);
  OK(cudaEventQuery(event));
  const float zero = 0;
  nothing<<<1, 1>>>();
  event = recorded(0);
  OK(cudaMemcpy(x, &zero, 4, cudaMemcpyHostToDevice));
  OK(cudaEventQuery(event));
  crash<<<1, 1, 0, stream>>>();
  EXPECT(poll(recorded(stream)) == cudaErrorIllegalAddress);
}
