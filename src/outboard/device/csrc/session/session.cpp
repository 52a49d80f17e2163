#include "session/session.h"

#include <ATen/Context.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdlib>

#include "python/callbacks.h"
#include "runtime/generator.h"

namespace outboard {
namespace {

constexpr size_t kMaxCopyingBytes = 256 << 20;  // The server holds each copy until it has come.

std::atomic<Session*> open_session{nullptr};
std::atomic<bool> must_fail{false}, has_opened{false};

// Runs as Python finishes, so the program's own exit handlers can still use the device. After
// Ctrl-C, Python then kills itself, and the C library's handlers never run.
void close_at_exit() {
  if (Session* session = open_session)
    session->link().close("the program is exiting", std::chrono::seconds(1));
}

void on_process_exit(int status, void*) {
  close_at_exit();
  if (must_fail && status == 0) {
    std::fflush(nullptr);
    _exit(1);
  }
}

void on_fork_in_child() {
  process_mutex().unlock();
  must_fail = false;
  if (Session* parents = open_session.exchange(nullptr)) parents->link().disown();
  renew_unchosen_seed();
}

}  // namespace

Session& Session::current() {
  Session* session;
  while (!(session = open_session)) {
    const py::gil_scoped_acquire gil;
    call_python("connect");
  }
  return *session;
}

Session* Session::if_open() { return open_session; }

Session::Session(Link& link, int devices, bool is_cuda, Options options)
    : is_cuda(is_cuda), options(options), server_{link} {
  link.must_pack = options.must_pack;
  link.may_spin = is_cuda;
  for (int index = 0; index < std::min(devices, kMaxDevices); ++index)
    memory_.emplace_back(*this, index);
}

bool Session::has_ever_opened() { return has_opened; }

void Session::open(py::object state, Link& link, int devices, bool is_cuda, Options options) {
  auto* session = new Session(link, devices, is_cuda, options);
  session->state_ = state.release();
  for (int index = 0; index < session->device_count(); ++index)
    generator_id(default_generator(index), *session);  // Passes on a seed that was set earlier.
  open_session = session;
  has_opened = true;
}

void Session::check_index(c10::DeviceIndex index) const {
  TORCH_CHECK(index < device_count(), "There is no device rgpu:", int{index},
              ": the server offers ", device_count(),
              ". Use a lower index, or start the server with more GPUs.");
}

void Session::abandon() {
  if (Session* session = open_session.exchange(nullptr)) {
    session->plans().clear();
    std::exchange(session->state_, {}).dec_ref();
  }
  renew_unchosen_seed();
}

void Session::send(const Packer& command, Site site) {
  link().send(command.view(), site);
  settle();
}

void Session::settle() {
  if (options.is_blocking) synchronize();
}

std::string Session::request(std::string_view command) {
  return checked(*link().request(command, current_site(), Link::Clock::time_point::max()));
}

void Session::download(Slot slot, uint64_t offset, Link::Target target) {
  note_synchronizing();
  checked(link().download(slot, offset, target, current_site()));
}

void Session::download_later(Slot slot, uint64_t offset, Link::Target target,
                             std::shared_ptr<char[]> block) {
  while (finish_copy(/*may_wait=*/copying_bytes_ > kMaxCopyingBytes)) continue;
  auto pieces = link().download_later(slot, offset, target, std::move(block), current_site());
  const std::lock_guard lock(process_mutex());
  copies_.push_back(std::make_shared<Copy>(Copy{std::move(pieces), target}));
  copying_bytes_ += target.size;
}

bool Session::finish_copy(bool may_wait) {
  if (copying_bytes_ == 0) return false;
  std::unique_lock lock(process_mutex());
  if (copies_.empty()) return false;
  const std::shared_ptr<Copy> copy = copies_.front();
  lock.unlock();
  if (!may_wait && !link().has_come(copy->pieces.back())) return false;
  link().await(copy->pieces.back(), /*is_in_stream=*/true);
  lock.lock();
  if (copies_.empty() || copies_.front() != copy) return true;
  copies_.pop_front();
  copying_bytes_ -= copy->target.size;
  lock.unlock();
  for (const Link::Promise& piece : copy->pieces) {
    if (piece->reply->failed) raise_failure(*piece->reply);
  }
  return true;
}

void Session::finish_copies() {
  while (finish_copy(/*may_wait=*/true)) continue;
}

bool Session::is_copying(std::optional<std::string_view> bytes) {
  while (finish_copy(/*may_wait=*/false)) continue;
  if (copying_bytes_ == 0) return false;
  const std::lock_guard lock(process_mutex());
  return std::any_of(copies_.begin(), copies_.end(), [&](const std::shared_ptr<Copy>& copy) {
    const auto [start, size] = copy->target;
    return !bytes || (bytes->data() < start + size && start < bytes->data() + bytes->size());
  });
}

void Session::raise_failure(const Link::Reply& reply) {
  const py::gil_scoped_acquire gil;
  call_python("raise_failure", to_bytes(reply.body));
}

std::string Session::checked(Link::Reply reply) {
  if (reply.failed || link().has_failures()) raise_failure(reply);
  while (finish_copy(/*may_wait=*/false)) continue;
  return std::move(reply.body);
}

void Session::synchronize() { request(pack_command<Command::kSynchronize>().view()); }

std::string Session::await(const Link::Promise& promise) {
  Link::Reply reply = link().await(promise);
  return reply.failed ? checked(std::move(reply)) : std::move(reply.body);
}

void Session::configure(uint64_t digest) {
  if (server_.settings_digest.load(std::memory_order_relaxed) == digest) return;
  const py::gil_scoped_acquire gil;
  server_.settings_digest =
      0;  // Should Ctrl-C land in the call, the server's settings are unknown.
  call_python("configure");
  server_.settings_digest = digest;
}

std::mutex& process_mutex() {
  static auto* mutex = new std::mutex;
  return *mutex;
}

void install_process_handlers() {
  pthread_atfork([] { process_mutex().lock(); }, [] { process_mutex().unlock(); },
                 on_fork_in_child);
  Py_AtExit(close_at_exit);
#ifdef __GLIBC__
  on_exit(on_process_exit, nullptr);
#else
  std::atexit([] { on_process_exit(0, nullptr); });  // Which is not told the status.
#endif
}

void fail_at_exit() { must_fail = true; }

void note_synchronizing() {
  constexpr const char* kCudasWords = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode != 2, kCudasWords);
  if (sync_debug_mode == 1) TORCH_WARN(kCudasWords);
}

// Covers what Configure carries, in wire/messages.py.
uint64_t settings_digest() {
  using at::Float32Backend, at::Float32Op;
  const at::Context& context = at::globalContext();
  uint64_t digest = 1;
  const auto add = [&](auto value, int bits) {
    digest = digest << bits | static_cast<uint64_t>(value);
  };
  add(c10::get_default_dtype_as_scalartype(), 8);
  for (const bool flag :
       {context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly(),
        context.allowFP16AccumulationCuBLAS(), context.userEnabledCuDNN(), context.benchmarkCuDNN(),
        context.deterministicCuDNN(), context.userEnabledMkldnn()}) {
    add(flag, 1);
  }
  add(context.allowFP16ReductionCuBLAS(), 3);
  add(context.allowBF16ReductionCuBLAS(), 3);
  for (const auto op : {Float32Op::MATMUL, Float32Op::CONV, Float32Op::RNN}) {
    add(context.float32Precision(Float32Backend::CUDA, op), 3);
  }
  for (const auto op : {Float32Op::MATMUL, Float32Op::CONV}) {
    add(context.float32Precision(Float32Backend::MKLDNN, op), 3);
  }
  return digest;
}

}  // namespace outboard
