// Copies and fills.
#include <set>

#include "core.h"

namespace outboard {
namespace {

constexpr size_t kUploadBytes = 1 << 20, kDownloadBytes = 4 << 20;

int settle(End& end, size_t width, size_t rows) {
  const bool is_on_device = holding(on_device, end.address);
  const bool was_on_device = is_reserved(end.address);
  if (end.side == Side::kEither) end.side = is_on_device ? Side::kDevice : Side::kHost;
  size_t extent;
  if (rows == 1) end.pitch = width;
  if (end.pitch < width || __builtin_mul_overflow(end.pitch, rows, &extent)) return kInvalidValue;
  if (end.side == Side::kDevice) return check_range(end.address, extent - end.pitch + width);
  return end.address && !is_on_device && !was_on_device ? 0 : kInvalidValue;
}

struct Copy2D {
  struct Part {
    size_t x, y;
    int type;
    DevPtr host, device;
    Ptr array;
    size_t pitch;
  } from, to;
  size_t width, rows;
};

char* host(DevPtr address) { return reinterpret_cast<char*>(address); }

// Rows go packed, as many in one piece as fit. A row that is too long goes in several.
int transfer(End device, End local, size_t width, size_t rows, Id stream, bool is_upload,
             bool is_sync) {
  const size_t limit = is_upload ? kUploadBytes : kDownloadBytes,
               step = std::max<size_t>(limit / width, 1);
  std::string packed;
  for (size_t row = 0; row < rows; row += step) {
    for (size_t done = 0; done < width; done += limit) {
      const size_t count = std::min(step, rows - row), part = std::min(limit, width - done);
      const DevPtr there = device.address + row * device.pitch + done;
      char* const here = host(local.address + row * local.pitch + done);
      packed.resize(count > 1 ? count * part : 0);
      char* const data = count > 1 ? packed.data() : here;
      if (!is_upload) TRY(send_download(stream, there, device.pitch, count, count * part, data));
      for (size_t n = 0; count > 1 && n < count; ++n) {
        if (is_upload)
          std::memcpy(data + n * part, here + n * local.pitch, part);
        else
          std::memcpy(here + n * local.pitch, data + n * part, part);
      }
      if (is_upload)
        TRY(send_upload(stream, there, device.pitch, count, is_sync, count * part, data));
    }
  }
  return 0;
}

int copy_2d(const void* description, std::optional<Id> stream) {
  if (!description) return kInvalidValue;
  const auto given = read_at<Copy2D>(description);
  if (given.from.type == kArrayMemory || given.to.type == kArrayMemory)
    return lacks("Copying a CUDA array");
  const auto end = [](const Copy2D::Part& part) {
    const Side side = part.type == kHostMemory     ? Side::kHost
                      : part.type == kDeviceMemory ? Side::kDevice
                                                   : Side::kEither;
    return End{(side == Side::kHost ? part.host : part.device) + part.y * part.pitch + part.x,
               part.pitch, side};
  };
  return copy(end(given.to), end(given.from), given.width, given.rows, stream);
}

End near(Ptr address) { return {DevPtr(address), 0, Side::kHost}; }
End far(DevPtr address) { return {address, 0, Side::kDevice}; }
End either(DevPtr address) { return {address, 0, Side::kEither}; }

int copy_on_device(End to, End from, size_t width, size_t rows, Id stream) {
  const Range &target = holding(on_device, to.address)->second,
              &source = holding(on_device, from.address)->second;
  // A pool's memory is mapped only on its own GPU, so the driver must be told of both.
  if (target.context != source.context && (target.is_pooled || source.is_pooled)) {
    for (size_t row = 0; row < rows; ++row)
      TRY(send_cuMemcpyPeerAsync(to.address + row * to.pitch, target.context,
                                 from.address + row * from.pitch, source.context, width, stream));
    return 0;
  }
  if (rows == 1) return send_cuMemcpyDtoDAsync_v2(to.address, from.address, width, stream);
  Copy2D both{{0, 0, kDeviceMemory, 0, from.address, nullptr, from.pitch},
              {0, 0, kDeviceMemory, 0, to.address, nullptr, to.pitch},
              width,
              rows};
  return send_cuMemcpy2DAsync_v2(&both, stream);
}

// With no stream, a copy between GPUs comes after all earlier work on them, and before all later.
int copy_in_order(End to, End from, size_t width, size_t rows) {
  const Id target = holding(on_device, to.address)->second.context,
           source = holding(on_device, from.address)->second.context;
  if (target == source) return copy_on_device(to, from, width, rows, 0);
  for (const Id context : std::set{target, source, current_context()}) {
    const Using scope(context);
    TRY(send_finish_context());
  }
  TRY(copy_on_device(to, from, width, rows, 0));
  return send_finish_context();
}

int check_fill(DevPtr to, size_t& pitch, size_t width, size_t rows, size_t item) {
  size_t row_bytes;
  if (__builtin_mul_overflow(width, item, &row_bytes)) return kInvalidValue;
  End end{to, pitch, Side::kDevice};
  TRY(settle(end, row_bytes, rows));
  return (to | (pitch = end.pitch)) % item ? kInvalidValue : 0;
}

}  // namespace

// With no stream, it is one of the calls that are synchronous. Every download waits.
int copy(End to, End from, size_t width, size_t rows, std::optional<Id> stream) {
  TRY(link_status());
  if (width == 0 || rows == 0) return 0;
  TRY(settle(to, width, rows));
  TRY(settle(from, width, rows));
  if (!stream) note_synchronized();
  Id on = stream.value_or(0);
  TRY(resolve_stream(on));
  if (to.side == Side::kDevice && from.side == Side::kDevice)
    return stream ? copy_on_device(to, from, width, rows, on)
                  : copy_in_order(to, from, width, rows);
  if (stream && is_capturing(on)) return capture_transfer(to, from, width, rows, on);
  if (to.side == Side::kDevice) return transfer(to, from, width, rows, on, true, !stream);
  if (from.side == Side::kDevice) {
    TRY(transfer(from, to, width, rows, on, false, !stream));
    return note_finished(on), 0;
  }
  for (size_t row = 0; row < rows; ++row)
    std::memmove(host(to.address + row * to.pitch), host(from.address + row * from.pitch), width);
  return 0;
}

}  // namespace outboard

int ob_cuMemcpy(DevPtr to, DevPtr from, size_t size) {
  return copy(either(to), either(from), size, 1, {});
}
int ob_cuMemcpyAsync(DevPtr to, DevPtr from, size_t size, Id stream) {
  return copy(either(to), either(from), size, 1, stream);
}
int ob_cuMemcpyHtoD_v2(DevPtr to, Ptr from, size_t size) {
  return copy(far(to), near(from), size, 1, {});
}
int ob_cuMemcpyHtoDAsync_v2(DevPtr to, Ptr from, size_t size, Id stream) {
  return copy(far(to), near(from), size, 1, stream);
}
int ob_cuMemcpyDtoH_v2(Ptr to, DevPtr from, size_t size) {
  return copy(near(to), far(from), size, 1, {});
}
int ob_cuMemcpyDtoHAsync_v2(Ptr to, DevPtr from, size_t size, Id stream) {
  return copy(near(to), far(from), size, 1, stream);
}
int ob_cuMemcpyDtoD_v2(DevPtr to, DevPtr from, size_t size) {
  return copy(far(to), far(from), size, 1, {});
}
int ob_cuMemcpyDtoDAsync_v2(DevPtr to, DevPtr from, size_t size, Id stream) {
  return copy(far(to), far(from), size, 1, stream);
}
int ob_cuMemcpy2D_v2(const void* description) { return copy_2d(description, {}); }
int ob_cuMemcpy2DAsync_v2(const void* description, Id stream) {
  return copy_2d(description, stream);
}
int ob_cuMemcpy2DUnaligned_v2(const void* description) { return copy_2d(description, {}); }

// An address tells which context it is of.
int ob_cuMemcpyPeer(DevPtr to, Id, DevPtr from, Id, size_t size) {
  return copy(far(to), far(from), size, 1, {});
}
int ob_cuMemcpyPeerAsync(DevPtr to, Id, DevPtr from, Id, size_t size, Id stream) {
  return copy(far(to), far(from), size, 1, stream);
}

#define MEMSET(bits, Item)                                                                        \
  int ob_cuMemsetD##bits##Async(DevPtr to, Item value, size_t count, Id stream) {                 \
    TRY(check_range(to, count, sizeof value));                                                    \
    return count ? send_cuMemsetD##bits##Async(to, value, count, stream) : 0;                     \
  }                                                                                               \
  int ob_cuMemsetD##bits##_v2(DevPtr to, Item value, size_t count) {                              \
    return ob_cuMemsetD##bits##Async(to, value, count, 0);                                        \
  }                                                                                               \
  int ob_cuMemsetD2D##bits##Async(DevPtr to, size_t pitch, Item value, size_t width, size_t rows, \
                                  Id stream) {                                                    \
    if (width == 0 || rows == 0) return link_status();                                            \
    TRY(check_fill(to, pitch, width, rows, sizeof value));                                        \
    return send_cuMemsetD2D##bits##Async(to, pitch, value, width, rows, stream);                  \
  }                                                                                               \
  int ob_cuMemsetD2D##bits##_v2(DevPtr to, size_t pitch, Item value, size_t width, size_t rows) { \
    return ob_cuMemsetD2D##bits##Async(to, pitch, value, width, rows, 0);                         \
  }
MEMSET(8, uint8_t)
MEMSET(16, uint16_t)
MEMSET(32, unsigned)
