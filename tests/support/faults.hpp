#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/backend/backend.hpp"
#include "vmm/size.hpp"

namespace vmm::test {

/// The driver calls that can be counted and made to fail. Opening a device is not among them.
enum class Call {
  memory_info,
  synchronize_device,
  create,
  release,
  export_handle,
  import_handle,
  reserve,
  unreserve,
  map,
  set_access,
  unmap,
  register_host,
  unregister_host,
  create_stream,
  destroy_stream,
  synchronize_stream,
  identify,
  copy,
  fill,
  create_event,
  destroy_event,
  record,
  is_complete,
  synchronize_event,
  wait,
};

/// What a driver hands out. A `handle` is device memory, and a `host_handle` is at
/// `Location::host`.
enum class Object { handle, reservation, mapping, registration, stream, event, host_handle };

/// The machine that `Faulty` shows.
struct Machine {
  /// Zero for the backend's own. Only `Host` can do with less.
  std::size_t granularity = 0;
  std::size_t memory = unlimited;
  /// Devices after the first are fakes: their rights are recorded, and that is all.
  int devices = 1;
  bool peer_access = true;
  /// Offer RDMA, whatever the backend says.
  bool rdma = false;
  /// Offer offloading, if the backend does.
  bool offloading = true;
};

/// For `Faulty<Host>`: pages of 64 KiB and so chunks of 8 MiB, and a peer.
inline constexpr Machine small_machine{.granularity = 64_KiB, .devices = 2, .rdma = true};

/// Controls and observes every `Faulty` backend for as long as it lives. There is one at a time,
/// and it must outlive all that uses the backend. Thread-safe.
///
/// An injected failure is `OutOfMemory` for create, reserve and register_host, and `Cause::driver`
/// for the rest. Its message has the word "injected".
class Faults {
 public:
  explicit Faults(Machine machine = {});
  Faults(const Faults&) = delete;
  Faults& operator=(const Faults&) = delete;
  ~Faults();

  /// Fails the `n`th call from now, counting from 1. Several can be armed.
  void fail_nth(std::size_t n);
  /// The same, among calls of one kind.
  void fail_nth(Call call, std::size_t n);
  void fail_all(Call call);
  /// Disarms all the above.
  void heal();
  /// Runs `hook` before each such call, unlocked, on the caller's thread. Null removes it.
  void before(Call call, std::function<void()> hook);
  void set_memory(std::size_t bytes);

  [[nodiscard]] std::size_t calls() const;
  [[nodiscard]] std::size_t calls(Call call) const;
  [[nodiscard]] std::size_t injected() const;
  [[nodiscard]] std::size_t live(Object kind) const;
  /// The bytes of all live handles, reservations, mappings or registrations.
  [[nodiscard]] std::size_t bytes(Object kind) const;
  /// Empty where nothing is mapped.
  [[nodiscard]] std::optional<Access> access(const void* address, int device = 0) const;
  [[nodiscard]] std::optional<MemoryProperties> properties(const void* address) const;
  /// What is still live, and any call that a real driver would have refused; empty if all is well.
  /// An object whose own destruction was made to fail is no leak.
  [[nodiscard]] std::string leaks() const;

 private:
  template <Backend B, bool LikeRocm>
  friend struct Faulty;

  using Key = std::pair<Object, std::uintptr_t>;

  struct Record {
    std::size_t size = 0;
    MemoryProperties properties = {};
    std::map<int, Access> access = {};
    std::function<void()> clean_up = {};  ///< Set once its destruction was made to fail.
  };

  struct Kind {
    std::size_t calls = 0;
    std::vector<std::size_t> doomed;
    bool broken = false;
    std::function<void()> hook;
  };

  static Faults& current();

  /// Counts a call, and throws if it is to fail.
  void enter(Call call, std::size_t size = 0, Location location = Location::device);
  /// Returns the key of a new handle, or throws if the memory is used up.
  Key add_handle(std::size_t size, MemoryProperties properties);
  void add(Key key, std::size_t size = 0);
  void add_mapping(std::uintptr_t address, std::size_t size, Key handle);
  void grant(std::uintptr_t address, std::size_t size, int device, Access access);
  /// Runs a call that destroys an object.
  void destroy(Call call, Key key, const std::function<void()>& really);
  void remove(Key key);
  [[nodiscard]] MemoryInfo capped(MemoryInfo real) const;

  [[nodiscard]] std::size_t bytes_locked(Object kind) const;
  [[nodiscard]] const Record* around(Object kind, std::uintptr_t address) const;

  Machine machine_;
  mutable std::mutex mutex_;
  Kind all_;
  std::array<Kind, static_cast<std::size_t>(Call::wait) + 1> kinds_;
  std::size_t injected_ = 0;
  std::uintptr_t last_handle_ = 0;
  std::map<Key, Record> records_;
  std::string misuse_;
};

/// One run of a `sweep`.
class Trial {
 public:
  Trial(Faults& control, std::vector<std::size_t> doomed)
      : faults(control), doomed_(std::move(doomed)) {}

  /// Runs `operation` with this trial's calls failing, and then heals. Returns false if it threw an
  /// injected failure; it may also get over one.
  bool attempt(const std::function<void()>& operation);

  Faults& faults;

 private:
  std::vector<std::size_t> doomed_;
};

struct SweepOptions {
  Machine machine = {};
  /// Also fails each of this many calls after the Nth, one at a time, so as to hit the rollback.
  std::size_t second_within = 0;
};

/// Runs `scenario` for N = 1, 2, ... until its one `attempt` makes fewer than N calls. After each
/// run it checks for leaks, and at the end that some call did fail.
void sweep(const SweepOptions& options, const std::function<void(Trial&)>& scenario);

}  // namespace vmm::test
