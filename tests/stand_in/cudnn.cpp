// The calls of cuDNN whose answers PyTorch reads. Every problem has one engine, and no workspace.
#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "state.h"

using namespace stand_in;

constexpr cudnnStatus_t kDone = CUDNN_STATUS_SUCCESS;

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return 13000; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "CUDNN_STATUS_NOT_INITIALIZED"; }
void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) { return *stream = 0, kDone; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
  const int parts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return *value = parts[part], kDone;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new_handle<cudnnHandle_t>();
  return enter_outside_capture() ? CUDNN_STATUS_NOT_INITIALIZED : kDone;
}

// Convolution and attention use the graph interface.

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t* descriptor) {
  return *descriptor = new_handle<cudnnBackendDescriptor_t>(), kDone;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const bool is_number = type == CUDNN_TYPE_INT64;
  const bool is_engine =
      name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  const bool is_shared_memory = name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED;
  if (count) *count = is_number || is_engine || is_shared_memory;
  if (is_shared_memory && values) *static_cast<int32_t*>(values) = 0;
  if (is_number && values && room > 0)
    *static_cast<int64_t*>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return kDone;
}

// Descriptors of tensors.

struct cudnnTensorStruct {
  std::vector<int> sizes;
};

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return *tensor = new cudnnTensorStruct, kDone;
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return delete tensor, kDone;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int room, cudnnDataType_t*,
                                         int* rank, int sizes[], int strides[]) {
  *rank = tensor->sizes.size();
  std::copy_n(tensor->sizes.begin(), std::min(room, *rank), sizes);
  std::fill_n(strides, std::min(room, *rank), 1);
  return kDone;
}

// Recurrent networks. PyTorch asks where each matrix and bias lies in one buffer of weights.

struct cudnnRNNStruct {
  int gates, directions, layers, item_bytes, input, hidden, projection;

  bool projects() const { return projection != hidden; }
  // In each layer and direction: those for the input, those for the state, then the projection.
  int matrices() const { return 2 * gates + projects(); }
  int rows(int matrix) const { return matrix == 2 * gates ? projection : hidden; }
  int columns(int layer, int matrix) const {
    if (matrix >= gates) return matrix == 2 * gates ? hidden : projection;
    return layer < directions ? input : directions * projection;
  }
  // All the matrices come first, and then all the biases.
  size_t matrix_offset(int layer, int matrix) const {
    size_t items = 0;
    for (int n = 0; n < layer * matrices() + matrix; ++n)
      items += size_t(rows(n % matrices())) * columns(n / matrices(), n % matrices());
    return items * item_bytes;
  }
  size_t bias_offset(int layer, int bias) const {
    return matrix_offset(layers * directions, 0) +
           size_t(layer * 2 * gates + bias) * hidden * item_bytes;
  }
};

struct cudnnRNNDataStruct {
  size_t steps, batch;
};

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* rnn) {
  return *rnn = new cudnnRNNStruct, kDone;
}
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) { return delete rnn, kDone; }
cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t* data) {
  return *data = new cudnnRNNDataStruct, kDone;
}
cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t data) {
  return delete data, kDone;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t ways, cudnnRNNInputMode_t,
                                       cudnnDataType_t dtype, cudnnDataType_t, cudnnMathType_t,
                                       int32_t input, int32_t hidden, int32_t projection,
                                       int32_t layers, cudnnDropoutDescriptor_t, uint32_t) {
  *rnn = {.gates = cell == CUDNN_LSTM  ? 4
                   : cell == CUDNN_GRU ? 3
                                       : 1,
          .directions = ways == CUDNN_BIDIRECTIONAL ? 2 : 1,
          .layers = layers,
          .item_bytes = dtype == CUDNN_DATA_DOUBLE  ? 8
                        : dtype == CUDNN_DATA_FLOAT ? 4
                                                    : 2,
          .input = input,
          .hidden = hidden,
          .projection = projection ? projection : hidden};
  return kDone;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t,
                                        cudnnRNNDataLayout_t, int steps, int batch, int,
                                        const int[], void*) {
  return *data = {size_t(steps), size_t(batch)}, kDone;
}

// As in cuDNN, what is kept for backward grows with the input, in a way that PyTorch cannot know.
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t data, size_t* workspace_bytes,
                                        size_t* reserve_bytes) {
  if (workspace_bytes) *workspace_bytes = 0;
  if (reserve_bytes) *reserve_bytes = data->steps * data->batch * rnn->hidden * rnn->item_bytes;
  return kDone;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* size) {
  return *size = rnn->bias_offset(rnn->layers * rnn->directions, 0), kDone;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t, const void* weights, int32_t number,
                                      cudnnTensorDescriptor_t matrix, void** matrix_address,
                                      cudnnTensorDescriptor_t bias, void** bias_address) {
  char* const first = static_cast<char*>(const_cast<void*>(weights));
  if (matrix) {
    matrix->sizes = {1, rnn->rows(number), rnn->columns(layer, number)};
    *matrix_address = first + rnn->matrix_offset(layer, number);
  }
  if (bias) {
    bias->sizes = {1, rnn->hidden, 1};
    *bias_address = first + rnn->bias_offset(layer, number);
  }
  return kDone;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* size) { return *size = 1024, kDone; }
