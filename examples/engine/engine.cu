// Serves three models of 4 GiB from memory that holds two, and times the first token
// beside freeing and reloading from pinned memory. The tokens must match a run with no pausing.

#include <chrono>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include <vmm/coding/gpu_kernels.cuh>
#include <vmm/vmm.hpp>

#include "decoder.cuh"

namespace engine {
namespace {

using namespace vmm::literals;
using Lease = vmm::Lease<vmm::Cuda>;
using Clock = std::chrono::steady_clock;

constexpr int model_count = 3;
constexpr std::size_t model_bytes = sizeof(Embedding) + layers * sizeof(Layer);

/// Tensor 0 of a model is its embedding, and the rest are its layers.
std::size_t size_of(int tensor) { return tensor == 0 ? sizeof(Embedding) : sizeof(Layer); }

struct Model {
  void* tensors[1 + layers] = {};
  Graph graphs[layers];
};

/// Decodes with a model that a subclass has put on the device, which has room for `slots` models.
class Engine {
 public:
  explicit Engine(std::size_t slots)
      : arena_(gpu_, {.quota = vmm::Quota{slots * model_bytes + 256_MiB},
                      .kernels = vmm::gpu_kernels()}) {}
  virtual ~Engine() = default;

  /// Appends 16 tokens to `output`, and returns the seconds to the first.
  double serve(int index, int token, std::vector<int>& output) {
    const Clock::time_point start = Clock::now();
    const Lease lease = bring_in(index);
    vmm::Seconds first{};
    for (int position = 0; position < 16; ++position) {
      output.push_back(token = step(models_[index], lease, token, position));
      if (position == 0) first = Clock::now() - start;
    }
    cache_.resize(0);
    return first.count();
  }

 protected:
  virtual Lease bring_in(int index) = 0;

  static void create(const Model& model, int index) {
    for (int tensor = 0; tensor <= layers; ++tensor) {
      generate<<<1024, 256>>>(static_cast<Half*>(model.tensors[tensor]),
                              size_of(tensor) / sizeof(Half),
                              static_cast<unsigned>(100 * index + tensor));
    }
    check(cudaDeviceSynchronize());
  }

  void capture(Model& model) const {
    for (int i = 0; i < layers; ++i) model.graphs[i] = decoder_.capture(model.tensors[i + 1], i);
  }

  vmm::Device<vmm::Cuda> gpu_{0};
  vmm::Stream<vmm::Cuda> stream_{gpu_};
  vmm::PausableArena<vmm::Cuda> arena_;
  Model models_[model_count];

 private:
  int step(const Model& model, const Lease& lease, int token, int position) {
    cache_.resize(static_cast<std::size_t>(position + 1) * sizeof(KvRow));
    for (int tensor = 0; tensor <= layers; ++tensor) {
      // Each layer runs as soon as its own weights are there.
      if (lease) lease.block(stream_, model.tensors[tensor]);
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
};

/// Weights are frozen and packed, and keep their addresses, so graphs are captured once.
class Leasing final : public Engine {
 public:
  explicit Leasing(std::size_t slots) : Engine(slots) {
    for (int index = 0; index < model_count; ++index) {
      const std::string name = std::to_string(index);
      arena_.configure(name, {.contents = vmm::Contents::frozen, .pack = true});
      residency_.add(name, name);
      const Lease lease = residency_.acquire(name);
      for (int tensor = 0; tensor <= layers; ++tensor) {
        models_[index].tensors[tensor] = arena_.allocate(size_of(tensor), name).release();
      }
      create(models_[index], index);
      capture(models_[index]);
    }
  }

 private:
  Lease bring_in(int index) override { return residency_.acquire_streamed(std::to_string(index)); }

  vmm::Residency<vmm::Cuda> residency_{arena_};
};

/// The baseline, which frees the least recently used of two. The addresses can change, so graphs
/// are captured again, during the copy.
class Reloading final : public Engine {
 public:
  Reloading() : Engine(0) {}

 private:
  Lease bring_in(int index) override {
    const int last = std::exchange(last_, index);
    if (on_device_[index]) return {};
    on_device_[0 + 1 + 2 - index - last].reset();  // The third of the three.
    std::byte* data = nullptr;
    check(cudaMalloc(&data, model_bytes));
    on_device_[index].reset(data, cudaFree);
    Model& model = models_[index];
    for (int tensor = 0; tensor <= layers; data += size_of(tensor++)) model.tensors[tensor] = data;
    if (!pinned_[index]) {
      create(model, index);
      check(cudaMallocHost(&data, model_bytes));
      pinned_[index].reset(data, cudaFreeHost);
      gpu_.copy(data, model.tensors[0], model_bytes);
    }
    stream_.copy(model.tensors[0], pinned_[index].get(), model_bytes);
    capture(model);
    return {};
  }

  int last_ = 1;
  std::shared_ptr<void> on_device_[model_count];
  std::shared_ptr<void> pinned_[model_count];
};

struct Result {
  std::vector<int> tokens;
  double first_token_ms = 0;  ///< The mean, once each model has been served twice.
};

Result run(Engine&& engine) {
  Result result;
  int request = 0;
  for (const int model : {0, 1, 2, 0, 1, 2, 1, 0, 2, 1, 0, 2, 1, 1, 0, 2}) {
    const double seconds = engine.serve(model, ++request, result.tokens);
    if (request > 6) result.first_token_ms += 1e3 * seconds / 10;
  }
  return result;
}

}  // namespace
}  // namespace engine

int main() {
  using namespace engine;
  const Result resident = run(Leasing{model_count});
  const Result leased = run(Leasing{2});
  const Result reloaded = run(Reloading{});
  const bool same = leased.tokens == resident.tokens && reloaded.tokens == resident.tokens;
  std::printf("%zu tokens (%d, %d, %d, ...) %s those of a run with no pausing\n",
              leased.tokens.size(), leased.tokens[0], leased.tokens[1], leased.tokens[2],
              same ? "match" : "DIFFER FROM");
  std::printf("mean time to the first token: %.1f ms; freeing and reloading: %.1f ms (%.2f x)\n",
              leased.first_token_ms, reloaded.first_token_ms,
              reloaded.first_token_ms / leased.first_token_ms);
  return same ? 0 : 1;
}
