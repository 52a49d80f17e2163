// The core as Python sees it. device/core.py describes each function.
#include "aten/dispatch.h"
#include "aten/values.h"
#include "python/alias.h"
#include "python/builtins.h"
#include "runtime/events.h"
#include "runtime/generator.h"
#include "runtime/pinned.h"
#include "session/capture.h"
#include "session/model_state.h"

namespace outboard {

void register_hooks();

namespace {

void install(py::object callbacks) {
  set_callbacks(std::move(callbacks));
  default_generator(0);  // Made now, so that a forked child never has to.
  install_process_handlers();
  register_allocator();
  register_guard(kDeviceType);
  register_hooks();
  register_layout_operations();
  register_transfers();
  register_attention_choice();
  register_shortcuts();
  register_pinned_factories();
  register_autocast();
  register_profiler();
  register_fallback();
}

py::list take_failures(Link& link) {
  py::list taken;
  for (const Link::Failure& failure : link.take_failures()) {
    taken.append(py::make_tuple(to_bytes(failure.body), describe_site(failure.site)));
  }
  return taken;
}

std::chrono::milliseconds duration_of(double seconds) {
  return std::chrono::milliseconds(static_cast<int64_t>(1000 * seconds));
}

bool drain(Link& link, double seconds) {
  const Packer command = pack_command<Command::kSynchronize>();
  return link.request(command.view(), kUnknownSite, Link::Clock::now() + duration_of(seconds))
      .has_value();
}

bool close_link(Link& link, const std::string& reason, double seconds) {
  const WithoutGil others_run;
  return link.close(reason, duration_of(seconds));
}

MemoryWatch& memory_of(int index) {
  Session& session = Session::current();
  session.check_index(index);
  return session.memory(index);
}

void open_new_session(py::object state, Link& link, int devices, bool is_cuda, py::handle options) {
  const auto flag = [&](const char* name) {
    return options.attr(name).cast<std::optional<bool>>();
  };
  Session::open(
      std::move(state), link, devices, is_cuda,
      {*flag("is_blocking"), *flag("keeps_values"), *flag("has_lazy_reads"), flag("must_pack")});
}

py::object number_of(const Fetch& fetch) {
  const std::optional<at::Scalar> scalar = fetch.scalar();
  if (!scalar) return py::none();
  if (scalar->isFloatingPoint()) return py::float_(scalar->toDouble());
  return py::int_(scalar->toLong());
}

py::dict read_traffic() {
  py::dict counts;
  counts["messages"] = traffic.messages.load();
  counts["waits"] = traffic.waits.load();
  counts["stalls"] = traffic.stalls.load();
  counts["plan_misses"] = traffic.plan_misses.load();
  counts["bytes_out"] = traffic.bytes_out.load();
  counts["bytes_in"] = traffic.bytes_in.load();
  counts["upload_bytes"] = traffic.upload_bytes.load();
  counts["cached_bytes"] = traffic.cached_bytes.load();
  counts["spared_bytes"] = traffic.spared_bytes.load();
  counts["download_bytes"] = traffic.download_bytes.load();
  counts["download_seconds"] = traffic.download_ns / 1e9;
  counts["wait_seconds"] = traffic.wait_ns / 1e9;
  counts["stall_seconds"] = traffic.stall_ns / 1e9;
  return counts;
}

}  // namespace
}  // namespace outboard

PYBIND11_MODULE(outboard_core, module) {
  using namespace outboard;
  py::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  module.def("install", &install);
  module.def("register_operation", &register_remote_operation);
  py::class_<Link::Gauges>(module, "Gauges", py::module_local())
      .def_readonly("shortest_wait_seconds", &Link::Gauges::shortest_wait_seconds)
      .def_readonly("running_seconds", &Link::Gauges::running_seconds)
      .def_readonly("receiving_seconds", &Link::Gauges::receiving_seconds)
      .def_readonly("uploaded_bytes", &Link::Gauges::uploaded_bytes)
      .def_readonly("uploading_bytes", &Link::Gauges::uploading_bytes);
  py::class_<Link, std::unique_ptr<Link, py::nodelete>>(module, "Link", py::module_local())
      .def(py::init<int, int, uint64_t>())
      .def("attach", &Link::attach)
      .def("close", &close_link)
      .def("drain", &drain)
      .def("gauges", &Link::gauges)
      .def("is_connected", &Link::is_connected)
      .def("has_ended", &Link::has_ended)
      .def("has_unconfirmed_work", &Link::has_unconfirmed_work)
      .def("last_work", &Link::last_work)
      .def("last_break", &Link::last_break)
      .def("take_failures", &take_failures);
  module.def("open_session", &open_new_session);
  module.def("session", [] { return Session::current().state(); });
  module.def("session_if_open", [] {
    const Session* session = Session::if_open();
    return session ? session->state() : py::handle(Py_None);
  });
  module.def("has_ever_connected", &Session::has_ever_opened);
  module.def("abandon_session", &Session::abandon);
  module.def("has_session", [] { return Session::if_open() != nullptr; });
  module.def("fail_at_exit", &fail_at_exit);
  module.def("send", [](std::string_view command) {
    Session::current().link().send(command, kUnknownSite);
  });
  module.def("request", [](std::string_view command) {
    Session& session = Session::current();
    session.configure(settings_digest());
    return to_bytes(session.request(command));
  });
  module.def("use_cache", [](std::string_view hints) { Session::current().use_cache(hints); });
  module.def("has_cache", [] {
    const Session* session = Session::if_open();
    return session && session->cache();
  });
  module.def("note_weight", &note_weight);
  module.def("note_new_parameter", &note_new_parameter);
  module.def("note_new_buffer", &note_new_buffer);
  py::class_<Fetch>(module, "Fetch", py::module_local())
      .def("has_come", &Fetch::has_come)
      .def("number", &number_of)
      .def("raise_failure", &Fetch::raise_failure);
  module.def("fetch", &Fetch::start);
  module.def("is_plainly_readable", &is_plainly_readable);
  module.def("accept_lazy_numbers", &accept_lazy_numbers);
  module.def("waits_by_site", &waits_by_site);
  module.def("traffic", &read_traffic);
  module.def("settings_digest", &settings_digest);
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("generator_restarts", [](int index) { return restarts_of_default_generator(index); });
  py::class_<Capture, std::shared_ptr<Capture>>(module, "Capture", py::module_local())
      .def(py::init(&Capture::begin))
      .def("end", [](Capture& capture, uint64_t pool,
                     bool is_abandoned) { return to_bytes(capture.end(pool, is_abandoned)); })
      .def("site_of",
           [](Capture& capture, size_t step) { return describe_site(capture.site_of(step)); })
      .def("replay", &Capture::replay);
  module.def("synchronize", [] {
    Session::current();
    c10::impl::getDeviceGuardImpl(kDeviceType)->synchronizeDevice(current_index);
  });
  module.def("is_capturing", [] {
    Session* session = Session::if_open();
    return session && Capture::of_this_thread(*session);
  });
  module.def("forget_plans", [] {
    if (Session* session = Session::if_open()) session->plans().clear();
  });
  py::class_<Snapshot>(module, "Snapshot", py::module_local())
      .def(py::init<const at::Generator&>())
      .def("restore", &Snapshot::restore)
      .def("reply", [](const Snapshot& snapshot) { return to_bytes(snapshot.reply()); });
  module.def("withhold_bytes", &withhold_bytes);
  module.def("supply_bytes", &supply_bytes);
  module.def("mark_state",
             [](const at::Tensor& tensor, int state) { mark_state(tensor, State(state)); });
  module.def("replace_state", &replace_state);
  module.def("note_first_step", &note_first_step);
  module.def("resume_updates", [] {
    if (Session* session = Session::if_open())
      session->link().post(pack_command<Command::kResumeUpdates>().view());
  });
  module.def("confirm_peak", [] {
    Session* session = Session::if_open();
    for (int index = 0; session && !session->is_capturing && index < session->device_count();)
      session->memory(index++).before_running(/*writes=*/true, kUnknownSite);
  });
  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  module.def("note_synchronizing", &note_synchronizing);
  module.def("current_index", [] { return int{current_index}; });
  module.def("set_index", [](int index) { current_index = index; });
  module.def("live_bytes", [](int index) { return memory_of(index).live_and_peak(); });
  module.def("reset_peak_bytes", [](int index) { memory_of(index).reset_peak(); });
  module.def("forget_what_fitted", [] {
    Session* session = Session::if_open();
    for (int index = 0; session && index < session->device_count(); ++index)
      session->memory(index).forget_what_fitted();
  });
  module.def("drop_graph", [](uint64_t number) {
    if (Session* session = Session::if_open())
      session->link().post(pack_command<Command::kDropGraph>(number).view());
  });
  module.def("alias_cuda", &alias_cuda);
  module.def("asked_gpus", &asked_gpus);
  module.def("show_gpus", &show_gpus);
  module.def("translate", &translate);
  module.def("shows_cuda", &shows_cuda);
  module.def("note_rgpu_import", &note_rgpu_import);
}
