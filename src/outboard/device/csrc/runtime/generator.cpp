#include "runtime/generator.h"

#include <ATen/EmptyTensor.h>

#include "session/capture.h"

namespace outboard {
namespace {

std::atomic<bool> is_seed_chosen{false};

// PyTorch's bindings lock a generator while they hold the GIL. A request gives up the GIL, so it
// must give up that lock too, or a second thread could take one and wait for the other.
class Unlocked {
 public:
  explicit Unlocked(const c10::GeneratorImpl& generator)
      : mutex_(const_cast<std::mutex&>(generator.mutex_)), was_locked_(!mutex_.try_lock()) {
    mutex_.unlock();
  }
  ~Unlocked() {
    if (was_locked_) mutex_.lock();
  }

 private:
  std::mutex& mutex_;
  const bool was_locked_;
};

at::TensorBase tensor_of(std::string_view bytes) {
  at::TensorBase tensor = at::detail::empty_cpu({static_cast<int64_t>(bytes.size())}, at::kByte);
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

class RemoteGenerator final : public c10::GeneratorImpl {
 public:
  RemoteGenerator(uint64_t id, c10::DeviceIndex index, uint64_t seed)
      : c10::GeneratorImpl({kDeviceType, index},
                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        id_(id),
        seed_(seed) {}

  ~RemoteGenerator() override {
    if (Session* home = home_) home->link().post(pack_command<Command::kDropGenerator>(id_).view());
  }

  static uint64_t next_id() {
    static std::atomic<uint64_t> next{
        kMaxDevices};  // A default generator's id is its device's index.
    return next++;
  }

  uint64_t id_in(Session& session) const {
    if (home_ != &session) {
      session.check_index(device_.index());
      const std::lock_guard lock(first_use_);  // Two threads must not both restart the stream.
      if (home_ != &session) send_seed(session);
    }
    return id_;
  }

  // Never connects: torch.manual_seed calls this in programs and workers that use no device.
  void set_current_seed(uint64_t seed) override {
    Session* session = Session::if_open();
    if (session) Capture::refuse(*session, "Seeding a generator");
    seed_ = seed;
    ++restarts;
    if (id_ < kMaxDevices) is_seed_chosen = true;
    if (session && device_.index() < session->device_count()) send_seed(*session);
  }

  void copy_from(const RemoteGenerator& source, Session& session) {
    const uint64_t index = device_.index();
    session.check_index(index);
    Capture::refuse(session, "Copying a generator's state from outside the graph");
    session.link().send(
        pack_command<Command::kCopyGenerator>(id_, source.id_in(session), index).view(),
        kUnknownSite);
    seed_ = source.seed_.load();
    home_ = &session;
    ++restarts;
  }

  uint64_t id() const { return id_; }
  std::atomic<uint64_t> restarts{0};

  void renew_seed() { seed_ = c10::detail::getNonDeterministicRandom(/*is_cuda=*/true); }

  uint64_t current_seed() const override { return seed_; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return seed_;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    const Unlocked unlocked(*this);
    {
      const py::gil_scoped_acquire gil;
      call_python(
          "fill_state",
          at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
              const_cast<c10::TensorImpl*>(&state))));
    }
    write_state({static_cast<const char*>(state.data()), static_cast<size_t>(state.numel())});
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const Unlocked unlocked(*this);
    const std::string bytes = read_state();
    return tensor_of(bytes).getIntrusivePtr();
  }

  void set_offset(uint64_t offset) override {
    const Unlocked unlocked(*this);
    const CudaState state{seed_, offset};
    write_state({reinterpret_cast<const char*>(&state), sizeof state});
  }

  uint64_t get_offset() const override {
    const Unlocked unlocked(*this);
    const std::string bytes = read_state();
    CudaState state;
    TORCH_CHECK_NOT_IMPLEMENTED(bytes.size() == sizeof state,
                                "A CPU server's generators have no offset. Use get_state().");
    std::memcpy(&state, bytes.data(), sizeof state);
    return state.offset;
  }

 private:
  struct CudaState {
    uint64_t seed, offset;
  };

  void write_state(std::string_view bytes) {
    Session& session = Session::current();
    Capture::refuse(session, "Generator.set_state");
    Packer command;
    command.record<Command::kSetGeneratorState>();
    command.natural(id_in(session));
    command.binary(bytes);
    const std::string reply = session.request(command.view());
    ++restarts;
    const py::gil_scoped_acquire gil;
    seed_ = call_python("value_of", to_bytes(reply)).cast<uint64_t>();
  }

  std::string read_state() const {
    Session& session = Session::current();
    Capture::refuse(session, "Generator.get_state");
    const std::string reply =
        session.request(pack_command<Command::kGetGeneratorState>(id_in(session)).view());
    const py::gil_scoped_acquire gil;
    return call_python("value_of", to_bytes(reply)).cast<std::string>();
  }

  void send_seed(Session& session) const {
    session.link().post(pack_command<Command::kSeed>(id_, seed_, uint64_t(device_.index())).view());
    home_ = &session;
  }

  RemoteGenerator* clone_impl() const override {
    auto copy = std::make_unique<RemoteGenerator>(next_id(), device_.index(), seed_);
    const Unlocked unlocked(*this);
    copy->copy_from(*this, Session::current());
    return copy.release();
  }

  const uint64_t id_;
  std::atomic<uint64_t> seed_;
  mutable std::atomic<Session*> home_{nullptr};  // The session that holds this generator.
  mutable std::mutex first_use_;
};

constexpr char kSavedInCapture[] =
    "This random state was saved during the capture of a CUDA graph. It differs at each replay, so "
    "it can only be restored in the same capture. To checkpoint code that draws no random numbers, "
    "pass preserve_rng_state=False.";

void add_copy(Capture& capture, uint64_t target, uint64_t source) {
  capture.add(pack_command<Command::kCopyGenerator>(target, source).view(), current_site());
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < kMaxDevices; ++i)
      made->push_back(
          at::make_generator<RemoteGenerator>(i, i, c10::detail::getNonDeterministicRandom(true)));
    return made;
  }();
  return generators.at(index);
}

uint64_t restarts_of_default_generator(c10::DeviceIndex index) {
  return default_generator(index).get<RemoteGenerator>()->restarts;
}

void renew_unchosen_seed() {
  for (int index = 0; !is_seed_chosen && index < kMaxDevices; ++index)
    default_generator(index).get<RemoteGenerator>()->renew_seed();
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<RemoteGenerator>(RemoteGenerator::next_id(), index,
                                             c10::default_rng_seed_val);
}

Snapshot::Snapshot(const at::Generator& source)
    : session_(Session::current()), copy_(new_generator(source.device().index())) {
  if (const auto capture = Capture::of_this_thread(session_)) {
    capture_ = capture;
    add_copy(*capture, copy_.get<RemoteGenerator>()->id(), generator_id(source, session_));
    return;
  }
  copy_.get<RemoteGenerator>()->copy_from(*source.get<RemoteGenerator>(), session_);
  const Packer command = pack_command<Command::kGetGeneratorState>(generator_id(copy_, session_));
  promise_ = session_.link().promise(command.view());
}

bool Snapshot::restore(const at::Generator& target) const {
  if (!promise_) {
    const auto capture = Capture::of_this_thread(session_);
    TORCH_CHECK(capture && capture == capture_.lock(), kSavedInCapture);
    add_copy(*capture, generator_id(target, session_), copy_.get<RemoteGenerator>()->id());
    return true;
  }
  if (&session_ != Session::if_open()) return false;
  target.get<RemoteGenerator>()->copy_from(*copy_.get<RemoteGenerator>(), session_);
  return true;
}

std::string Snapshot::reply() const {
  TORCH_CHECK(promise_, kSavedInCapture);
  return session_.await(promise_);
}

void withhold_bytes(const at::Tensor& state) {
  state.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "This random state's bytes are still on the server. Use state.clone() here.");
}

void supply_bytes(const at::Tensor& state, std::string_view bytes) {
  state.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor_of(bytes).storage());
  state.unsafeGetTensorImpl()->set_python_dispatch(false);
}

uint64_t generator_id(const at::Generator& generator, Session& session) {
  TORCH_CHECK(generator.device().type() == kDeviceType,
              "Expected a 'rgpu' device type for generator but found '", generator.device().type(),
              "'. Make it with torch.Generator(\"rgpu\").");
  return generator.get<RemoteGenerator>()->id_in(session);
}

}  // namespace outboard
