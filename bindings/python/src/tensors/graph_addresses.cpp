#include "graph_addresses.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>  // NOLINT(modernize-deprecated-headers): for explicit_bzero

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "layout.hpp"

namespace vmm::torch {
namespace {

// What is needed of cuda.h, which a build for another backend does not have.

enum NodeType : int { kernel_node = 0, copy_node = 1, fill_node = 2, child_graph_node = 4 };

struct KernelNodeParameters {
  void* function;
  std::array<unsigned, 7> dimensions_and_shared_bytes;
  void** parameters;
  void** extra;
  void* kernel;
  void* context;
};

/// `CUDA_MEMCPY3D`, as words.
struct CopyNodeParameters {
  struct Side {
    std::array<std::size_t, 6> position_type_and_host;
    const void* device;
    std::array<std::size_t, 4> array_and_pitch;
  };
  Side source, target;
  std::array<std::size_t, 3> extent;
};

struct FillNodeParameters {
  const void* target;
  std::array<std::size_t, 4> value_and_extent;
};

constexpr std::uintptr_t extra_buffer = 1;

struct DriverCannotTell : std::exception {};

/// A function of the driver that the process has loaded.
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) {
    const std::unique_ptr<void, int (*)(void*)> driver{
        ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), ::dlclose};
    address_ = driver ? ::dlsym(driver.get(), name) : nullptr;
    if (address_ == nullptr) throw DriverCannotTell{};
  }

  template <class... Arguments>
  [[nodiscard]] bool succeeds(Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...) == 0;
  }
  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (!succeeds(arguments...)) throw DriverCannotTell{};
  }

 private:
  void* address_;
};

class GraphReader {
 public:
  GraphAddresses read_capture(void* stream) {
    int status = 0;
    void* graph = nullptr;
    capture_info_(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr);
    if (graph == nullptr) throw DriverCannotTell{};
    for (std::vector<void*> graphs{graph}; !graphs.empty();) {
      const std::vector<void*> nodes = nodes_of(graphs.back());
      graphs.pop_back();
      for (void* node : nodes) read_node(node, graphs);
    }
    std::ranges::sort(found_);
    found_.erase(std::ranges::unique(found_).begin(), found_.end());
    return std::move(found_);
  }

 private:
  [[nodiscard]] std::vector<void*> nodes_of(void* graph) const {
    std::size_t count = 0;
    get_nodes_(graph, nullptr, &count);
    std::vector<void*> nodes(count);
    if (count != 0) get_nodes_(graph, nodes.data(), &count);
    return nodes;
  }

  void read_node(void* node, std::vector<void*>& graphs_to_read) {
    int type = 0;
    node_type_(node, &type);
    if (type == kernel_node) {
      read_kernel(node);
    } else if (type == copy_node) {
      CopyNodeParameters copy{};
      copy_parameters_(node, &copy);
      found_.insert(found_.end(), {copy.source.device, copy.target.device});
    } else if (type == fill_node) {
      FillNodeParameters fill{};
      fill_parameters_(node, &fill);
      found_.push_back(fill.target);
    } else if (type == child_graph_node) {
      child_graph_(node, &graphs_to_read.emplace_back());
    }
  }

  void read_kernel(void* node) {
    KernelNodeParameters launch{};
    kernel_parameters_(node, &launch);
    const std::byte* buffer = nullptr;
    for (void** extra = launch.extra; extra != nullptr && *extra != nullptr; extra += 2) {
      if (reinterpret_cast<std::uintptr_t>(extra[0]) == extra_buffer) {
        buffer = static_cast<const std::byte*>(extra[1]);
      }
    }
    if (launch.parameters == nullptr && buffer == nullptr) return;
    const bool is_function = launch.function != nullptr;
    const DriverFunction& describe = is_function ? function_parameter_ : kernel_parameter_;
    void* const handle = is_function ? launch.function : launch.kernel;
    std::size_t offset = 0;
    std::size_t size = 0;
    for (std::size_t i = 0; describe.succeeds(handle, i, &offset, &size); ++i) {
      read_parameter(launch.parameters != nullptr ? launch.parameters[i] : buffer + offset, size);
    }
  }

  /// In a struct, two small integers side by side look like a low address. Tags have high ones.
  void read_parameter(const void* bytes, std::size_t size) {
    const std::uintptr_t lowest = size == sizeof(void*) ? 1 : 1ULL << 40U;
    for (std::size_t offset = 0; offset + sizeof(void*) <= size; offset += sizeof(void*)) {
      const auto word = read_at<std::uintptr_t>(bytes, offset);
      if (word >= lowest) found_.push_back(reinterpret_cast<const void*>(word));
    }
  }

  DriverFunction capture_info_{"cuStreamGetCaptureInfo_v3"};
  DriverFunction get_nodes_{"cuGraphGetNodes"};
  DriverFunction node_type_{"cuGraphNodeGetType"};
  DriverFunction kernel_parameters_{"cuGraphKernelNodeGetParams_v2"};
  DriverFunction copy_parameters_{"cuGraphMemcpyNodeGetParams"};
  DriverFunction fill_parameters_{"cuGraphMemsetNodeGetParams"};
  DriverFunction child_graph_{"cuGraphChildGraphNodeGetGraph"};
  DriverFunction function_parameter_{"cuFuncGetParamInfo"};
  DriverFunction kernel_parameter_{"cuKernelGetParamInfo"};
  GraphAddresses found_;
};

constexpr std::size_t stack_to_clear = std::size_t{256} << 10U;

[[gnu::noinline]] void clear_frame() {
  std::array<std::byte, stack_to_clear> frame;  // NOLINT(*-member-init): this sets it.
  ::explicit_bzero(frame.data(), frame.size());
}

}  // namespace

std::optional<GraphAddresses> addresses_in_capture(void* stream) try {
  return GraphReader{}.read_capture(stream);
} catch (const DriverCannotTell&) {
  return std::nullopt;
}

void clear_unused_stack() {
  // For the main thread the question reads /proc, so it is asked once.
  static thread_local const std::uintptr_t lowest = [] {
    pthread_attr_t attributes;
    if (::pthread_getattr_np(::pthread_self(), &attributes) != 0) return UINTPTR_MAX;
    void* address = nullptr;
    std::size_t size = 0;
    ::pthread_attr_getstack(&attributes, &address, &size);
    ::pthread_attr_destroy(&attributes);
    return reinterpret_cast<std::uintptr_t>(address);
  }();
  const auto here = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  if (here > lowest && here - lowest > 2 * stack_to_clear) clear_frame();
}

}  // namespace vmm::torch
