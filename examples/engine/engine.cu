// Serves three models of 4 GiB from memory that holds two, and times the first token after a switch
// beside freeing and reloading from pinned memory. The tokens must match a run with no pausing.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include <vmm/coding/gpu_kernels.cuh>
#include <vmm/vmm.hpp>

#include "decoder.cuh"

namespace engine {
namespace {

using namespace vmm::literals;
using Clock = std::chrono::steady_clock;

constexpr int model_count = 3;
constexpr std::size_t model_bytes = sizeof(Embedding) + layers * sizeof(Layer);

/// Tensor 0 of a model is its embedding, and the rest are its layers.
std::size_t size_of(int tensor) { return tensor == 0 ? sizeof(Embedding) : sizeof(Layer); }

struct Model {
  std::string tag;
  void* tensors[1 + layers] = {};
  Graph graphs[layers];
};

/// Decodes with whichever model is asked for, and puts out the least recently used to make room.
class Engine {
 public:
  explicit Engine(std::size_t slots)
      : slots_(slots),
        arena_(gpu_, {.quota = vmm::Quota{slots * model_bytes + 256_MiB},
                      .kernels = vmm::gpu_kernels()}) {}
  virtual ~Engine() = default;

  /// Appends 16 tokens to `output`. Returns the seconds to the first if the model was not resident.
  std::optional<double> serve(int index, int token, std::vector<int>& output) {
    const Clock::time_point start = Clock::now();
    const bool switched = recent_.remove(index) == 0;
    if (switched) bring_in(index, make_room());
    recent_.push_front(index);
    std::chrono::duration<double> first{};
    for (int position = 0; position < 16; ++position) {
      output.push_back(token = step(models_[index], token, position));
      if (position == 0) first = Clock::now() - start;
    }
    if (waking_) std::exchange(waking_, {})->wait();
    cache_.resize(0);
    return switched ? std::optional{first.count()} : std::nullopt;
  }

 protected:
  /// Makes a model resident, in place of `old` if that is not null.
  virtual void bring_in(int index, Model* old) = 0;

  static void create(void* data, int index, int tensor) {
    generate<<<1024, 256>>>(static_cast<Half*>(data), size_of(tensor) / sizeof(Half),
                            static_cast<unsigned>(100 * index + tensor));
    check(cudaDeviceSynchronize());
  }

  void capture(Model& model) const {
    for (int i = 0; i < layers; ++i) model.graphs[i] = decoder_.capture(model.tensors[i + 1], i);
  }

  std::size_t slots_;
  vmm::Device<vmm::Cuda> gpu_{0};
  vmm::Stream<vmm::Cuda> stream_{gpu_};
  vmm::PausableArena<vmm::Cuda> arena_;
  Model models_[model_count];
  std::optional<vmm::Transfer<vmm::Cuda>> waking_;

 private:
  Model* make_room() {
    if (recent_.size() < slots_) return nullptr;
    Model* old = &models_[recent_.back()];
    recent_.pop_back();
    return old;
  }

  int step(const Model& model, int token, int position) {
    cache_.resize(static_cast<std::size_t>(position + 1) * sizeof(KvRow));
    for (int tensor = 0; tensor <= layers; ++tensor) {
      // Each layer runs as soon as its own weights are there.
      if (waking_) waking_->block(stream_, model.tensors[tensor]);
      if (tensor == 0) decoder_.begin(model.tensors[0], token, position);
      if (tensor != 0) check(cudaGraphLaunch(model.graphs[tensor - 1].get(), stream_));
    }
    vmm::Buffer logits = arena_.allocate_async(vocabulary * sizeof(float), stream_, "scratch");
    token = decoder_.end(model.tensors[0], logits.data());
    arena_.deallocate_async(std::move(logits), stream_);
    return token;
  }

  vmm::Buffer activations_ = arena_.allocate(sizeof(Activations), "scratch");
  vmm::GrowableBuffer<vmm::Cuda> cache_ = arena_.allocate_growable(32'768 * sizeof(KvRow), "kv");
  Decoder decoder_{stream_, activations_.data(), cache_.data()};
  std::list<int> recent_;
};

/// Weights are frozen and packed, and keep their addresses, so graphs are captured once.
class Swapping final : public Engine {
 public:
  using Engine::Engine;

 private:
  void bring_in(int index, Model* old) override {
    Model& model = models_[index];
    if (!model.tag.empty()) {
      waking_ = old ? arena_.swap_async(old->tag, model.tag) : arena_.resume_async(model.tag);
      return;
    }
    if (old) arena_.pause(old->tag);
    model.tag = "model " + std::to_string(index);
    arena_.configure(model.tag, {.contents = vmm::Contents::frozen, .pack = true});
    for (int tensor = 0; tensor <= layers; ++tensor) {
      model.tensors[tensor] = arena_.allocate(size_of(tensor), model.tag).release();
      create(model.tensors[tensor], index, tensor);
    }
    capture(model);
  }
};

/// The baseline. The addresses can change, so graphs are captured again, during the copy.
class Reloading final : public Engine {
 public:
  using Engine::Engine;

 private:
  void bring_in(int index, Model* old) override {
    if (old) {
      on_device_[old - models_].reset();
      *old = {};
    }
    std::byte* data = nullptr;
    check(cudaMalloc(&data, model_bytes));
    on_device_[index].reset(data, cudaFree);
    Model& model = models_[index];
    for (int tensor = 0; tensor <= layers; data += size_of(tensor++)) model.tensors[tensor] = data;
    if (!pinned_[index]) {
      for (int tensor = 0; tensor <= layers; ++tensor) create(model.tensors[tensor], index, tensor);
      check(cudaMallocHost(&data, model_bytes));
      pinned_[index].reset(data, cudaFreeHost);
      gpu_.copy(data, model.tensors[0], model_bytes);
    }
    stream_.copy(model.tensors[0], pinned_[index].get(), model_bytes);
    capture(model);
  }

  std::shared_ptr<void> on_device_[model_count];
  std::shared_ptr<void> pinned_[model_count];
};

struct Result {
  std::vector<int> tokens;
  double first_token_ms = 0;  ///< The median, once every model has been put out before.
};

Result run(Engine&& engine) {
  Result result;
  std::vector<double> times;
  int request = 0;
  for (const int model : {0, 1, 2, 0, 1, 1, 2, 0, 2, 1, 0, 2, 1, 1, 0, 2}) {
    const std::optional<double> seconds = engine.serve(model, ++request, result.tokens);
    if (seconds && request > 5) times.push_back(1e3 * *seconds);
  }
  std::ranges::sort(times);
  if (!times.empty()) result.first_token_ms = times[times.size() / 2];
  return result;
}

}  // namespace
}  // namespace engine

int main() {
  using namespace engine;
  const Result resident = run(Swapping{model_count});
  const Result swapped = run(Swapping{2});
  const Result reloaded = run(Reloading{2});
  const bool same = swapped.tokens == resident.tokens && reloaded.tokens == resident.tokens;
  std::printf("%zu tokens (%d, %d, %d, ...) %s those of a run with no pausing\n",
              swapped.tokens.size(), swapped.tokens[0], swapped.tokens[1], swapped.tokens[2],
              same ? "match" : "DIFFER FROM");
  std::printf("first token after a switch: %.1f ms; freeing and reloading: %.1f ms (%.2f x)\n",
              swapped.first_token_ms, reloaded.first_token_ms,
              reloaded.first_token_ms / swapped.first_token_ms);
  return same ? 0 : 1;
}
