// The native half of `ipc.py` and `_sending.py`. Python cuts long waits into slices, so that signals get
// through.
#pragma once

#include "bound_block.hpp"

namespace cupool::python {

using bound_channel = ending_unlocked<ipc::channel>;
using milliseconds = std::chrono::milliseconds;

/// What `channel::send` needs of a resource.
struct sending_resource {
  const pool_access& from;

  [[nodiscard]] const memory_pool_base& pool() const noexcept { return from; }
  friend CUstream stream_of(const sending_resource&, cuda::stream_ref stream) noexcept {
    return stream.get();
  }
};

/// This process's number for the GPU that a buffer was on in its sender. Host memory follows the thread.
inline placed_stream stream_for_arrival(memory_kind kind, const nb::bytes& gpu) {
  const std::string_view uuid = view_of(gpu);
  return without_gil([&] {
    detail::load_sharing();
    int device = detail::device_count() - 1;
    while (device > 0 && bytes_of(sockets::uuid_of(device)) != uuid) --device;
    return bound_block::place(CU_STREAM_LEGACY, kind, device);
  });
}

/// False also if the process that had the offer has gone.
inline bool ask_of_offer(question::kind what, ticket about) {
  if (offer_server* const own = offer_server::running; own != nullptr && own->name == about.server)
    return what == question::kind::is_open ? own->offers->has(about.offer)
                                           : !own->offers->take(about.offer).empty();
  try {
    return sender_connection::to(about.server)->ask(what, about.offer, handle_signals) != 0;
  } catch (const ipc::error& failure) {
    return failure.code() == ipc::errc::timed_out;
  }
}

inline void bind_offers(nb::module_& module) {
  using tickets = std::vector<std::pair<std::uint64_t, std::uint64_t>>;

  module.def("gpu_of", [](const bound_block& sent) {
    detail::load_sharing();
    return copy_of(bytes_of(sockets::uuid_of(sent.memory().device)));
  });
  module.def("offer", [](const bound_block& sent) {
    const ticket made = sent.after_all_work("send a buffer", [&](const placed_stream& latest) {
      return sent.memory().make_offer(latest, handle_signals);
    });
    return std::pair{made.server, made.offer};
  });
  module.def("claim", [](std::uint64_t server, std::uint64_t offer, memory_kind kind, const nb::bytes& gpu) {
    const placed_stream stream = stream_for_arrival(kind, gpu);
    from_peer received = without_gil([&] {
      const placed_stream::scope on{stream};
      require_no_capture(stream, "receive a buffer");
      pending_frees::all().await_room(pending_frees::peers);
      std::shared_ptr<sender_connection> sender = sender_connection::to(server);
      return from_peer{sender->claim(offer, handle_signals), sender};
    });
    return bound_block{block_of(std::move(received), kind, stream.device()), stream, {}};
  });
  module.def("claim_empty", [](memory_kind kind, const nb::bytes& gpu) {
    const placed_stream stream = stream_for_arrival(kind, gpu);
    return bound_block{{{}, kind, nullptr, 0, stream.device()}, stream, {}};
  });
  module.def(
      "still_open",
      [](tickets all) {
        const auto has_ended = [](auto one) {
          return !ask_of_offer(question::kind::is_open, {one.first, one.second});
        };
        all.erase(std::remove_if(all.begin(), all.end(), has_ended), all.end());
        return all;
      },
      unlocked{});
  module.def(
      "withdraw",
      [](const tickets& all) {
        for (const auto& [server, offer] : all) ask_of_offer(question::kind::withdraw, {server, offer});
      },
      unlocked{});
  module.def(
      "has_work_under_way",
      [] {
        offer_server* const server = offer_server::running;
        return server != nullptr && detail::driver_usable() && server->has_work_under_way();
      },
      unlocked{});
}

inline void bind_channels(nb::module_& module) {
  using users = std::vector<uid_t>;
  const auto bound = [](ipc::channel made) {
    return nb::cast(new bound_channel{std::move(made)}, nb::rv_policy::take_ownership);
  };

  nb::class_<bound_channel>(module, "Channel")
      .def("fd", [](bound_channel& self) { return self->fd(); })
      .def(
          "outstanding", [](bound_channel& self) { return self->outstanding(); }, unlocked{})
      .def(
          "wait_released",
          [](bound_channel& self, std::size_t at_most, int timeout) {
            self->wait_released(milliseconds{timeout}, at_most);
          },
          unlocked{})
      .def("send",
           [](bound_channel& self, const bound_block& sent, const nb::bytes& metadata, int timeout) {
             const block& memory = sent.memory();
             if (memory.pool() == nullptr)
               detail::refuse("send this buffer over a channel",
                              "it was received; copy it into one of your own");
             sent.after_all_work("send a buffer", [&, text = view_of(metadata)](const placed_stream& latest) {
               self->send(sending_resource{*memory.pool()}, memory.data, memory.size,
                          cuda::stream_ref{placed_stream::scope{latest}.get()}, text, milliseconds{timeout});
             });
           })
      .def(
          "receive",
          [](bound_channel& self, std::uintptr_t handle, nb::object keeper, int timeout) {
            const placed_stream stream{stream_at(handle), without_gil(detail::default_device)};
            ipc::buffer arrived = without_gil([&] {
              return self->receive(cuda::stream_ref{placed_stream::scope{stream}.get()},
                                   milliseconds{timeout});
            });
            nb::bytes metadata = copy_of(arrived.metadata());
            block memory = block_of({std::move(arrived), nullptr}, memory_kind::device, stream.device());
            return std::pair{bound_block{std::move(memory), stream, std::move(keeper)}, std::move(metadata)};
          },
          nb::arg("handle"), nb::arg("stream").none(), nb::arg("timeout"));

  module.def("connect", [bound](const nb::bytes& path, const users& trusted, int timeout) {
    const std::string name{view_of(path)};
    return bound(without_gil([&] { return ipc::connect(name, milliseconds{timeout}, {trusted}); }));
  });
  module.def("adopt",
             [bound](int fd, const users& trusted) { return bound(ipc::channel::adopt(fd, {trusted})); });
  module.def("channel_pair", [bound] {
    auto [first, second] = ipc::channel_pair();
    return std::pair{bound(std::move(first)), bound(std::move(second))};
  });

  nb::class_<ipc::listener>(module, "Listener")
      .def("__init__",
           [](ipc::listener* self, const nb::bytes& path, const users& trusted) {
             const std::string name{view_of(path)};
             without_gil([&] { new (self) ipc::listener{name, {trusted}}; });
           })
      .def("fd", &ipc::listener::fd)
      .def("accept", [bound](const ipc::listener& self, int timeout) {
        return bound(without_gil([&] { return self.accept(milliseconds{timeout}); }));
      });
}

}  // namespace cupool::python
