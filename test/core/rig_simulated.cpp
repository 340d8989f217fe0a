#include <core/rig.hpp>
#include <cstring>
#include <simulator/machine.hpp>

namespace cupool::test {
namespace {

constexpr std::uint64_t blocked_steps = 100000;

CUgraph graph_of(rig::graph item) { return static_cast<CUgraph>(item.handle); }

}  // namespace

struct rig::state : simulator::machine {};

bool rig::available() { return true; }
rig::rig() : state_{std::make_unique<state>()} {}
rig::~rig() = default;

CUstream rig::stream(bool blocking) { return state_->create_stream(blocking); }
void rig::destroy(CUstream stream) { state_->destroy_stream(stream); }
void rig::synchronize(CUstream stream) { state_->synchronize(stream); }
void rig::wait(CUstream stream, CUstream other) { state_->wait(stream, other); }
void rig::adopt_thread() { state_->set_device(0); }

CUcontext rig::enter_new_context(context_kind which) {
  CUcontext made = which == context_kind::green ? state_->create_green_context() : state_->create_context();
  state_->set_context(made);
  return made;
}

void rig::enter(CUcontext context) { state_->set_context(context); }
void rig::destroy(CUcontext context) { state_->destroy_context(context); }

void rig::host_function(CUstream stream, const std::function<void()>& call) {
  state_->synchronize(stream);
  state_->as_host_function(call);
}

void rig::busy(CUstream stream, unsigned length) { state_->keep_busy(stream, length); }
void rig::block(CUstream stream) { state_->back_up(stream, blocked_steps); }
void rig::unblock() { state_->advance(blocked_steps); }
bool rig::is_busy(CUstream stream) { return state_->is_busy(stream); }

void rig::write(CUstream stream, void* pointer, std::size_t bytes, std::uint8_t value) {
  if (stream == cpu) std::memset(pointer, value, bytes);
  state_->write(stream, pointer, bytes, value);
}

void rig::expect(CUstream stream, const void* pointer, std::size_t bytes, std::uint8_t value) {
  state_->expect(stream, pointer, bytes, value);
}

void rig::copy(CUstream stream, void* to, const void* from, std::size_t bytes, std::uint8_t expected) {
  expect(stream, from, bytes, expected);
  write(stream, to, bytes, expected);
}

void rig::begin_capture(CUstream stream, bool /*global*/) { state_->begin_capture(stream); }
rig::graph rig::end_capture(CUstream stream) { return {state_->end_capture(stream)}; }

void rig::expect_late(CUstream stream, const void* pointer, std::uint8_t value, CUstream waiter,
                      early_edge how) {
  expect(stream, pointer, 1, value);
  state_->wait(
      waiter, stream,
      how == early_edge::programmatic ? simulator::edge::programmatic : simulator::edge::launch_completion);
}

void rig::empty_kernel(CUstream stream, bool programmatic) {
  state_->capture_kernel(stream, programmatic ? simulator::edge::programmatic : simulator::edge::plain);
}

void rig::weaken_dependencies(CUstream stream) {
  state_->weaken_capture_dependencies(stream, simulator::edge::launch_completion);
}

rig::graph rig::clone(graph original) {
  state_->retain_graph(graph_of(original));
  return original;
}

rig::graph rig::instantiate(graph original) { return clone(original); }
void rig::launch(graph executable, CUstream stream) { state_->launch(graph_of(executable), stream); }
void rig::destroy(graph item) { state_->destroy_graph(graph_of(item)); }

rig::graph rig::update(graph executable, graph definition) {
  destroy(executable);
  return clone(definition);
}

void rig::reset_device() { state_->reset_device(0); }
void rig::restart_device() { state_->set_device(0); }
void rig::raise_sticky_error() { state_->raise_sticky_error(); }
bool rig::is_managed(const void* pointer) { return state_->is_managed(pointer); }
std::uint64_t rig::driver_calls() { return state_->calls(); }

bool rig::eventually(const std::function<bool()>& condition) {
  state_->advance(blocked_steps);
  return condition();
}

std::string rig::faults() {
  state_->synchronize_all();
  std::string text;
  for (const std::string& violation : state_->take_violations()) text += violation + "\n";
  return text;
}

}  // namespace cupool::test
