#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/growable_impl-inl.hpp"
#include "vmm/detail/arena/arena_impl-inl.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/streaming/streamer_impl.hpp"
#include "vmm/detail/streaming/streamer_state.hpp"

namespace vmm::detail {

/// What a `LayerUse` owns.
class UseImpl final : public OpenUse {
 public:
  UseImpl(std::shared_ptr<StreamerState> state, StreamHandle stream,
          std::optional<std::size_t> layer)
      : state_(std::move(state)),
        in_use_(state_->tag()),
        record_(state_->begin_use(stream, layer)) {}
  UseImpl(const UseImpl&) = delete;
  UseImpl& operator=(const UseImpl&) = delete;
  ~UseImpl() override {
    if (is_open_) state_->tag().device().quietly([&] { state_->end_use(record_); });
  }

  void end() override {
    check_usable(state_->tag().device());
    is_open_ = false;
    state_->end_use(record_);
  }

 private:
  const std::shared_ptr<StreamerState> state_;
  const StreamedTag::InUse in_use_;
  const UseRecord record_;
  bool is_open_ = true;
};

VMM_INLINE StreamerImpl::StreamerImpl(const ArenaImpl& arena, std::string_view tag,
                                      std::span<const StreamedLayer> layers,
                                      const StreamingOptions& options) {
  with_context("stream " + quoted_tag(tag),
               [&] { state_ = make_process_local<StreamerState>(arena, tag, layers, options); });
}

VMM_INLINE StreamerState& StreamerImpl::state() const {
  if (!state_) fail(Cause::invalid_state, "this streamer was moved from");
  check_usable(state_->tag().device());
  return *state_;
}

VMM_INLINE std::size_t StreamerImpl::layer_count() const { return state().layer_count(); }
VMM_INLINE const void* StreamerImpl::data(std::size_t layer) const { return state().data(layer); }
VMM_INLINE LayerPlace StreamerImpl::place(std::size_t layer) const { return state().place(layer); }
VMM_INLINE StreamingStats StreamerImpl::stats() const { return state().stats(); }

VMM_INLINE std::unique_ptr<OpenUse> StreamerImpl::use(StreamHandle stream,
                                                      std::optional<std::size_t> layer) const try {
  static_cast<void>(state());
  return std::make_unique<UseImpl>(state_, stream, layer);
} catch (Error& error) {
  add_context(error, layer ? "use " + layer_name(*layer) : "use_in_replay");
  throw;
}

VMM_INLINE void StreamerImpl::read(void* to, std::size_t layer, std::size_t offset,
                                   std::size_t size) const {
  with_context("read", [&] { state().read(static_cast<std::byte*>(to), layer, offset, size); });
}

VMM_INLINE void StreamerImpl::set_budget(std::size_t device_bytes,
                                         std::optional<std::size_t> host_bytes) const {
  with_context("set_budget", [&] { state().set_budget(device_bytes, host_bytes); });
}

VMM_INLINE void StreamerImpl::set_layer_seconds(std::vector<double> seconds) const {
  with_context("set_layer_seconds", [&] { state().set_layer_seconds(std::move(seconds)); });
}

VMM_INLINE void StreamerImpl::tune(const std::function<void()>& pass) const {
  with_context("tune", [&] { state().tune(pass); });
}

VMM_INLINE void StreamerImpl::forget_graphs() const { state().forget_graphs(); }

}  // namespace vmm::detail
