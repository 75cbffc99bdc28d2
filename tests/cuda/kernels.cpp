#include <cuda_runtime_api.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "coding/samples.hpp"
#include "support/device.hpp"
#include "support/work.hpp"
#include "vmm/detail/codec/digest.hpp"

namespace vmm::test::samples {
namespace {

using detail::Frame;

/// Samples on the device, with their frame table and packed bytes in pinned memory. Guard bytes lie
/// around every run, and the packed runs start at each multiple of 16 within a 128-byte line.
class Rig {
 public:
  explicit Rig(std::vector<Sample> samples) : samples_(std::move(samples)) {
    // Laid out as offsets first, with what the CPU makes of each sample.
    std::vector<std::pair<std::size_t, std::size_t>> offsets;
    for (const Sample& sample : samples_) {
      on_cpu_.push_back(pack(sample.bytes));
      offsets.emplace_back(append(data_image_, sample.bytes, sample.offset),
                           append(packed_image_, on_cpu_.back().bytes, offsets.size() % 8 * 16));
    }
    data_.reset(allocate(cudaMalloc, data_image_.size()));
    packed_.reset(allocate(cudaMallocHost, packed_image_.size()));
    table_.reset(allocate(cudaMallocHost, samples_.size() * sizeof(Frame)));
    for (std::size_t i = 0; i < samples_.size(); ++i) {
      Frame& frame = *std::construct_at(frames() + i);
      frame.data = data_.get() + offsets[i].first;
      frame.packed = packed_.get() + offsets[i].second;
      frame.size = static_cast<std::uint32_t>(samples_[i].bytes.size());
      frame.packed_size = static_cast<std::uint32_t>(on_cpu_[i].bytes.size());
      frame.pattern = on_cpu_[i].pattern;
    }
    set_data(data_image_);
    std::memcpy(packed_.get(), packed_image_.data(), packed_image_.size());
  }

  Frame* frames() const { return reinterpret_cast<Frame*>(table_.get()); }
  std::size_t count() const { return samples_.size(); }
  const Sample& sample(std::size_t i) const { return samples_[i]; }
  const Packed& on_cpu(std::size_t i) const { return on_cpu_[i]; }

  void erase_data() { set_data(Bytes(data_image_.size(), guard)); }
  void erase_packed() { std::fill_n(packed_.get(), packed_image_.size(), guard); }

  /// Requires that all of the device memory, guards included, is as it was laid out.
  void check_data() const {
    const Bytes actual = get_data();
    for (std::size_t i = 0; i < count(); ++i) {
      INFO(samples_[i].name);
      const std::byte* run = actual.data() + (frames()[i].data - data_.get());
      CHECK(matching(samples_[i].bytes, run) == samples_[i].bytes.size());
    }
    CHECK(matching(data_image_, actual.data()) == data_image_.size());
  }

  /// The same for the packed bytes.
  void check_packed() const {
    for (std::size_t i = 0; i < count(); ++i) {
      INFO(samples_[i].name);
      CHECK(matching(on_cpu_[i].bytes, frames()[i].packed) == on_cpu_[i].bytes.size());
    }
    CHECK(matching(packed_image_, packed_.get()) == packed_image_.size());
  }

  bool data_is_erased() const { return get_data() == Bytes(data_image_.size(), guard); }

  static constexpr std::byte guard{0xa5};

 private:
  struct FreeDevice {
    void operator()(std::byte* memory) const { cudaFree(memory); }
  };
  struct FreeHost {
    void operator()(std::byte* memory) const { cudaFreeHost(memory); }
  };

  static std::byte* allocate(cudaError_t (*allocator)(void**, std::size_t), std::size_t size) {
    void* memory = nullptr;
    REQUIRE(allocator(&memory, size) == cudaSuccess);
    return static_cast<std::byte*>(memory);
  }

  /// Adds `run` to `image`, `offset` past a multiple of 256, and says where.
  static std::size_t append(Bytes& image, const Bytes& run, std::size_t offset) {
    const std::size_t start = (image.size() / 256 + 1) * 256 + offset;
    image.resize(start + run.size() + 256, guard);
    std::ranges::copy(run, image.data() + start);
    return start;
  }

  /// How many leading bytes agree.
  static std::size_t matching(const Bytes& expected, const std::byte* actual) {
    const auto stop = std::mismatch(expected.begin(), expected.end(), actual).first;
    return static_cast<std::size_t>(stop - expected.begin());
  }

  void set_data(const Bytes& bytes) {
    REQUIRE(cudaMemcpy(data_.get(), bytes.data(), bytes.size(), cudaMemcpyDefault) == cudaSuccess);
  }

  Bytes get_data() const {
    Bytes bytes(data_image_.size());
    REQUIRE(cudaMemcpy(bytes.data(), data_.get(), bytes.size(), cudaMemcpyDefault) == cudaSuccess);
    return bytes;
  }

  std::vector<Sample> samples_;
  std::vector<Packed> on_cpu_;
  Bytes data_image_;
  Bytes packed_image_;
  std::unique_ptr<std::byte, FreeDevice> data_;
  std::unique_ptr<std::byte, FreeHost> packed_;
  std::unique_ptr<std::byte, FreeHost> table_;
};

void wait_for_kernels() { REQUIRE(cudaDeviceSynchronize() == cudaSuccess); }

std::vector<Sample> only_weights(std::size_t size) {
  Random random{1};
  return {{"bf16", bf16(size, random), 0}};
}

}  // namespace

TEST_CASE("the digest kernel agrees with the CPU", "[kernels]") {
  require_device();
  const Rig rig{assortment(1)};
  const detail::DigestKey key = detail::random_digest_key();
  backend_kernels().digest(rig.frames(), rig.count(), key, nullptr);
  wait_for_kernels();
  for (std::size_t i = 0; i < rig.count(); ++i) {
    INFO(rig.sample(i).name);
    CHECK(rig.frames()[i].digest == detail::digest_of(key, rig.sample(i).bytes));
  }
}

TEST_CASE("the measure kernel agrees with the CPU", "[kernels]") {
  require_device();
  const Rig rig{assortment(2)};
  for (Frame& frame : std::span{rig.frames(), rig.count()}) frame.pattern = frame.packed_size = 1;
  backend_kernels().measure(rig.frames(), rig.count(), nullptr);
  wait_for_kernels();
  for (std::size_t i = 0; i < rig.count(); ++i) {
    INFO(rig.sample(i).name);
    CHECK(rig.frames()[i].packed_size == rig.on_cpu(i).bytes.size());
    CHECK(rig.frames()[i].pattern == rig.on_cpu(i).pattern);
  }
}

TEST_CASE("digesting and measuring reach every frame, when it takes several launches",
          "[kernels]") {
  require_device();
  Random random{5};
  std::vector<Sample> samples(10'000);
  for (Sample& sample : samples) sample = {"bf16", bf16(64, random), 0};
  const Rig rig{std::move(samples)};
  for (Frame& frame : std::span{rig.frames(), rig.count()}) frame.packed_size = 1;
  const detail::DigestKey key = detail::random_digest_key();
  backend_kernels().digest(rig.frames(), rig.count(), key, nullptr);
  backend_kernels().measure(rig.frames(), rig.count(), nullptr);
  wait_for_kernels();
  for (std::size_t i = 0; i < rig.count(); ++i) {
    REQUIRE(rig.frames()[i].digest == detail::digest_of(key, rig.sample(i).bytes));
    REQUIRE(rig.frames()[i].packed_size == rig.on_cpu(i).bytes.size());
  }
}

TEST_CASE("the pack kernel writes the CPU's bytes and no others", "[kernels]") {
  require_device();
  Rig rig{assortment(3)};
  rig.erase_packed();
  backend_kernels().pack(rig.frames(), rig.count(), detail::PackedOn::host, nullptr);
  wait_for_kernels();
  rig.check_packed();
}

TEST_CASE("the unpack kernel restores what the CPU packed, and writes nothing else", "[kernels]") {
  require_device();
  Rig rig{assortment(4)};
  rig.erase_data();
  backend_kernels().unpack(rig.frames(), rig.count(), detail::PackedOn::host, nullptr);
  wait_for_kernels();
  rig.check_data();
}

TEST_CASE("the pack kernel stays inside a packed size that is too small", "[kernels]") {
  require_device();
  Rig rig{only_weights(4 * tile)};
  rig.erase_packed();
  Frame& frame = *rig.frames();
  const std::span<const std::byte> room{frame.packed, frame.packed_size};
  frame.packed_size -= 64;
  backend_kernels().pack(&frame, 1, detail::PackedOn::host, nullptr);
  wait_for_kernels();
  CHECK(std::count(room.end() - 64, room.end(), Rig::guard) == 64);
  CHECK(frame.packed_size == detail::coding_failed);
}

TEST_CASE("the unpack kernel leaves a malformed frame alone", "[kernels]") {
  require_device();
  using detail::coding::directory_bytes;
  Rig rig{only_weights(tile)};
  rig.erase_data();
  Frame& frame = *rig.frames();
  SECTION("a wrong size") { frame.packed_size -= 16; }
  SECTION("a damaged directory") { std::memset(frame.packed, 0xff, directory_bytes); }
  SECTION("too many quotients") {
    std::memset(frame.packed + directory_bytes, 0xff, frame.packed_size - directory_bytes);
  }
  backend_kernels().unpack(&frame, 1, detail::PackedOn::host, nullptr);
  wait_for_kernels();
  CHECK(rig.data_is_erased());
  CHECK(frame.packed_size == detail::coding_failed);
}

TEST_CASE("kernels leave the caller's last error alone, and accept no frames", "[kernels]") {
  require_device();
  const Rig rig{only_weights(tile)};
  const Kernels kernels = backend_kernels();
  const cudaError_t callers = cudaSetDevice(-1);
  REQUIRE(callers != cudaSuccess);
  kernels.load();
  kernels.measure(rig.frames(), rig.count(), nullptr);
  kernels.pack(nullptr, 0, detail::PackedOn::host, nullptr);
  CHECK(cudaGetLastError() == callers);
  wait_for_kernels();
}

}  // namespace vmm::test::samples
