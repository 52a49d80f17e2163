// Functions, and launching them. What CUDA would refuse at once is refused here at once.
#include <algorithm>
#include <array>

#include "core.h"

namespace outboard {
namespace {

enum FunctionAttribute { kMaxThreads = 0, kMaxDynamicShared = 8, kFunctionAttributes = 16 };
constexpr int kCacheConfig = -1;  // Among a function's settings.

struct Shape {
  unsigned sizes[6];  // Of the grid, and then of a block.
  unsigned shared, is_cooperative = 0;
  dim3 cluster{};
};

struct Function {
  Id module;
  std::array<int, kFunctionAttributes> attributes;
  unsigned argument_bytes = 0;
  std::vector<std::pair<unsigned, unsigned>> arguments{};  // Each one's offset and size.
  std::map<int, int> settings{};
};
auto& functions = *new std::unordered_map<Id, Function>;
auto& looked_up = *new std::map<std::pair<Id, std::string>, Id>;

int pack(const Function& function, Ptr* arguments, Ptr* extra, std::string& block) {
  block.assign(function.argument_bytes, 0);
  if (extra && !arguments) {
    const char* given = nullptr;
    size_t size = 0;
    for (; *extra; extra += 2) {
      if (uintptr_t(extra[0]) == 1)
        given = static_cast<const char*>(extra[1]);
      else if (uintptr_t(extra[0]) == 2 && extra[1])
        size = read_at<size_t>(extra[1]);
      else
        return kInvalidValue;
    }
    if (size < block.size() || (!given && !block.empty())) return kInvalidValue;
    if (given) block.assign(given, block.size());
  }
  for (size_t n = 0; n < function.arguments.size(); ++n) {
    const auto [offset, size] = function.arguments[n];
    if (arguments ? !arguments[n] : !extra) return kInvalidValue;
    if (arguments) std::memcpy(&block[offset], arguments[n], size);
    if (size == 8 && is_pinned(read_at<DevPtr>(&block[offset])))
      return lacks("Giving a kernel host memory");
  }
  return 0;
}

// The next call's answer depends on what has been set.
int key_by_settings(Id& function) {
  TRY(resolve_function(function));
  state.key.emplace();
  for (const auto& setting : functions[function].settings) append(*state.key, setting);
  return 0;
}

int launch(Id id, const Shape& shape, Id stream, Ptr* arguments, Ptr* extra) {
  static auto& block = *new std::string;
  TRY(resolve_function(id));
  const Function& function = functions[id];
  if (!find(function.module, Type::kModule)) return kInvalidHandle;
  const Id context = state.objects[id].context;
  Id streams_context;
  TRY(ob_cuStreamGetCtx(stream, &streams_context));
  if (streams_context != context) return kInvalidHandle;
  const std::vector<int>& limits = state.devices[state.objects[context].device].attributes;
  for (int n = 0; n < 6; ++n)
    if (shape.sizes[n] == 0 || shape.sizes[n] > unsigned(limits[n < 3 ? 5 + n : n - 1]))
      return kInvalidValue;
  const int threads = shape.sizes[3] * shape.sizes[4] * shape.sizes[5];
  if (threads > limits[1] || shape.shared > unsigned(function.attributes[kMaxDynamicShared]))
    return kInvalidValue;
  if (threads > function.attributes[kMaxThreads]) return kOutOfResources;
  TRY(pack(function, arguments, extra, block));
  if (!shape.is_cooperative && !shape.cluster.x)
    return send_launch(id, stream, &shape, block.size(), block.data());
  TRY(key_by_settings(id));  // Only the driver knows whether such a shape fits.
  append(*state.key, shape);
  return send_launch_checked(id, stream, &shape, block.size(), block.data());
}

// A kernel's settings are a device's, and here they are those of its function in one context.
template <typename Action>
int for_device(int device, const Action& action) {
  Id context = current_context();
  if (int own; ob_cuCtxGetDevice(&own) || own != device)
    TRY(ob_cuDevicePrimaryCtxRetain(&context, device));
  const Using scope(context);
  return action();
}

}  // namespace
}  // namespace outboard

int ob_cuModuleGetFunction(Id* function, Id module, const char* name) {
  if (!name || !find(module, Type::kModule)) return name ? kInvalidHandle : kInvalidValue;
  Id& known = looked_up[{module, name}];
  if (!known) {
    TRY(send_look_up(&known, module, name));
    const std::string& reply = state.reply;
    Function& made = functions[known] = {module, read_at<decltype(made.attributes)>(&reply[0])};
    for (size_t at = sizeof made.attributes; at + 8 <= reply.size(); at += 8) {
      const auto [offset, size] = made.arguments.emplace_back(read_at<unsigned>(&reply[at]),
                                                              read_at<unsigned>(&reply[at + 4]));
      made.argument_bytes = std::max(made.argument_bytes, offset + size);
    }
  }
  return give(function, known);
}

int ob_cuLaunchKernel(Id id, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                      unsigned bz, unsigned shared, Id stream, Ptr* arguments, Ptr* extra) {
  return launch(id, {{gx, gy, gz, bx, by, bz}, shared}, stream, arguments, extra);
}

int ob_cuLaunchCooperativeKernel(Id id, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned shared, Id stream,
                                 Ptr* arguments) {
  return launch(id, {{gx, gy, gz, bx, by, bz}, shared, true}, stream, arguments, nullptr);
}

int ob_cuLaunchKernelEx(const void* config, Id function, Ptr* arguments, Ptr* extra) {
  struct Config {
    dim3 grid, block;
    unsigned shared;
    Id stream;
    const char* attributes;
    unsigned count;
  };
  constexpr size_t kAttributeBytes = 72;
  if (!config) return kInvalidValue;
  const auto [grid, block, shared, stream, attributes, count] = read_at<Config>(config);
  Shape shape{{grid.x, grid.y, grid.z, block.x, block.y, block.z}, shared};
  for (unsigned n = 0; n < count; ++n) {
    const char* const each = attributes + n * kAttributeBytes;
    switch (const int kind = read_at<int>(each)) {
      case 2:
        shape.is_cooperative = read_at<int>(each, 8) != 0;
        break;
      case 4:
        shape.cluster = read_at<dim3>(each, 8);
        break;
      // To ignore these changes no result: they are hints of caches, scheduling and early starts.
      case 0:
      case 1:
      case 5:
      case 6:
      case 8:
      case 9:
      case 10:
      case 11:
      case 14:
        break;
      default:
        return lacks("Launch attribute " + std::to_string(kind));
    }
  }
  return launch(function, shape, stream, arguments, extra);
}

int ob_cuFuncGetAttribute(int* value, int attribute, Id function) {
  TRY(resolve_function(function));
  if (attribute < 0 || attribute >= kFunctionAttributes) return kInvalidValue;
  const int found = functions[function].attributes[attribute];
  return found == INT32_MIN ? kInvalidValue : give(value, found);
}

int ob_cuFuncSetAttribute(Id id, int attribute, int value) {
  TRY(resolve_function(id));
  Function& function = functions[id];
  if (function.settings.count(attribute) && function.settings[attribute] == value) return 0;
  TRY(send_cuFuncSetAttribute(id, attribute, value));
  if (attribute >= 0 && attribute < kFunctionAttributes) function.attributes[attribute] = value;
  return give(&function.settings[attribute], value);
}

int ob_cuFuncSetCacheConfig(Id function, int config) {
  TRY(resolve_function(function));
  TRY(send_cuFuncSetCacheConfig(function, config));
  return give(&functions[function].settings[kCacheConfig], config);
}

int ob_cuFuncGetParamInfo(Id function, size_t index, size_t* offset, size_t* size) {
  TRY(resolve_function(function));
  const auto& arguments = functions[function].arguments;
  if (index >= arguments.size()) return kInvalidValue;
  give(offset, arguments[index].first);
  return give(size, arguments[index].second);
}

int ob_cuKernelGetParamInfo(Id kernel, size_t index, size_t* offset, size_t* size) {
  int device = 0;
  ob_cuCtxGetDevice(&device);
  return for_device(device, [&] { return ob_cuFuncGetParamInfo(kernel, index, offset, size); });
}

int ob_cuKernelGetAttribute(int* value, int attribute, Id kernel, int device) {
  return for_device(device, [&] { return ob_cuFuncGetAttribute(value, attribute, kernel); });
}

int ob_cuKernelSetAttribute(int attribute, int value, Id kernel, int device) {
  return for_device(device, [&] { return ob_cuFuncSetAttribute(kernel, attribute, value); });
}

int ob_cuKernelSetCacheConfig(Id kernel, int config, int device) {
  return for_device(device, [&] { return ob_cuFuncSetCacheConfig(kernel, config); });
}

int ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, Id function, int threads,
                                                            size_t shared, unsigned flags) {
  TRY(key_by_settings(function));
  return send_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads,
                                                                   shared, flags);
}

int ob_cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Id function, int threads,
                                                   size_t shared) {
  return ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared,
                                                                 0);
}

int ob_cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Id function, Ptr shared_for,
                                        size_t shared, int limit) {
  return ob_cuOccupancyMaxPotentialBlockSizeWithFlags(blocks, threads, function, shared_for, shared,
                                                      limit, 0);
}

// The callback is the client's, so with one, each size of block is asked about in turn.
int ob_cuOccupancyMaxPotentialBlockSizeWithFlags(int* blocks, int* threads, Id function,
                                                 Ptr shared_for, size_t shared, int limit,
                                                 unsigned flags) {
  if (!shared_for) TRY(key_by_settings(function));
  if (!shared_for)
    return send_cuOccupancyMaxPotentialBlockSizeWithFlags(blocks, threads, function, nullptr,
                                                          shared, limit, flags);
  TRY(resolve_function(function));
  const Id context = state.objects[function].context;
  const int warp = attribute(10, context), most = functions[function].attributes[kMaxThreads];
  int best_size = 0, best_count = 0, count;
  for (int size = limit > 0 ? std::min(limit, most) : most; size > 0;
       size = (size - 1) / warp * warp) {
    const size_t needed = reinterpret_cast<size_t (*)(int)>(shared_for)(size);
    TRY(ob_cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&count, function, size, needed,
                                                                flags));
    if (count * size > best_count * best_size) best_size = size, best_count = count;
  }
  give(blocks, best_count * attribute(16, context));
  return give(threads, best_size);
}

// A tensor map is an argument of Hopper's kernels, and only the driver knows its form.
int ob_cuTensorMapEncodeTiled(void* map, int type, unsigned rank, DevPtr address, size_t* sizes,
                              size_t* strides, unsigned* box, unsigned* steps, int interleave,
                              int swizzle, int promotion, int fill) {
  constexpr unsigned kMaxRank = 5;
  if (!rank || rank > kMaxRank || !sizes || (rank > 1 && !strides) || !box || !steps)
    return kInvalidValue;
  struct {
    int options[6];
    size_t sizes[kMaxRank], strides[kMaxRank];
    unsigned box[kMaxRank], steps[kMaxRank];
  } layout{{type, int(rank), interleave, swizzle, promotion, fill}, {}, {}, {}, {}};
  std::copy_n(sizes, rank, layout.sizes), std::copy_n(strides, rank - 1, layout.strides);
  std::copy_n(box, rank, layout.box), std::copy_n(steps, rank, layout.steps);
  return send_encode_tensor_map(map, address, &layout);
}
