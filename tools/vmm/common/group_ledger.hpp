#pragma once

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "common/registry.hpp"
#include "common/text.hpp"
#include "vmm/detail/os/member_file.hpp"

namespace vmm::run {

/// A setting in shared memory that may have been changed. All zeros says that it has not.
template <class Value>
class ChangedSetting {
 public:
  void set(Value value) noexcept {
    value_ = value;
    is_set_ = true;
  }
  [[nodiscard]] Value value_or(Value original) const noexcept {
    return is_set_ ? value_.load() : original;
  }

 private:
  std::atomic<Value> value_;
  std::atomic<bool> is_set_;
};

/// What `vmm set` has put in place of the options of `vmm run`.
struct ChangedSettings {
  ChangedSetting<std::size_t> limit;
  ChangedSetting<int> priority;
};

/// What the processes of a group have charged to their limit and their overflow, on each device,
/// and their changed settings. It is a file in the registry with a row of counters for each member,
/// and outlives its removal. Nobody waits for a lock to change a counter, so a member can be killed
/// or stopped at any instant. It is thread-safe.
class GroupLedger {
 public:
  /// Joins at the first call in each process, and never leaves. A process has one group.
  [[nodiscard]] static GroupLedger& of(const Token& group) {
    static std::atomic<GroupLedger*> joined = nullptr;
    GroupLedger* known = joined;
    if (known != nullptr && known->pid_ == ::getpid()) return *known;
    remove_unused();
    auto fresh = std::make_unique<GroupLedger>(group);
    return joined.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
  }

  /// Removes the files of the groups that have ended.
  static void remove_unused() {
    for (const std::string& name : registry_entries()) {
      if (!name.starts_with(beginning) || !name.ends_with(ending)) continue;
      const std::string path = registry_path() / name;
      // A removal locks the file, and this process could be stopped meanwhile.
      if (MemberFile::is_in_use(path)) continue;
      if (const Descriptor file = open_to_read(path))
        MemberFile::remove_if_unused(file.get(), path);
    }
  }

  explicit GroupLedger(const Token& group)
      : file_({.path = path_once_unlocked(group),
               .label = "the limit",
               .size = sizeof(Table),
               .slots = max_members},
              [](void* data, std::size_t slot, bool /*is_first*/) {
                auto& table = *static_cast<Table*>(data);
                clear(table.rows.at(slot));
                table.row_count = std::max(table.row_count.load(), slot + 1);
              }) {}

  [[nodiscard]] ChangedSettings& changes() const noexcept { return table_.changes; }

  /// The column of a device, which is the same in all members.
  [[nodiscard]] std::size_t column_of(const Uuid& uuid) {
    std::uint64_t key = 0;
    for (const char c : uuid.view()) key = (key ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
    key |= std::uint64_t{1} << 63U;
    for (std::size_t column = 0; column < max_columns; ++column) {
      std::uint64_t found = 0;
      if (table_.keys.at(column).compare_exchange_strong(found, key) || found == key) return column;
    }
    throw std::runtime_error{"the processes that share the limit see more than 64 devices"};
  }

  /// The column of the host memory that stands in for a device's.
  [[nodiscard]] std::size_t overflow_column_of(const Uuid& uuid) {
    return column_of(Uuid{"host " + std::string{uuid.view()}});
  }

  /// Members look after they have added, so together they never go over. They look before too, so
  /// that bytes which cannot fit do not make another's charge fail. It makes no system call unless
  /// the bytes seem not to fit.
  [[nodiscard]] bool try_charge(std::size_t column, std::uint64_t bytes, std::uint64_t limit) {
    if (bytes > limit || !is_within(column, limit - bytes)) return false;
    own_[column] += bytes;
    if (is_within(column, limit)) return true;
    uncharge(column, bytes);
    return false;
  }

  void uncharge(std::size_t column, std::uint64_t bytes) noexcept { own_[column] -= bytes; }

  /// By the living members. It makes a system call for each other one that has charged any.
  [[nodiscard]] std::uint64_t charged(std::size_t column) {
    std::uint64_t bytes = 0;
    for (std::size_t slot = 0; slot < table_.row_count; ++slot) {
      Row& row = table_.rows[slot];
      if (row[column] == 0) continue;
      if (file_.is_taken(slot)) {
        bytes += row[column];
      } else if (const std::unique_lock lock{clearing_, std::try_to_lock}) {
        file_.clear_if_vacant(slot, [&] { clear(row); });
      }
    }
    return bytes;
  }

 private:
  using MemberFile = detail::MemberFile;

  static constexpr const char* beginning = "group-";
  static constexpr const char* ending = ".limit";
  static constexpr std::size_t max_members = 512;
  static constexpr std::size_t max_columns = 64;

  using Row = std::array<std::atomic<std::uint64_t>, max_columns>;

  /// All zeros is a valid state. A change of layout needs a new `format_version`.
  struct Table {
    std::array<Row, max_members> rows;
    Row keys;                            ///< A hash of each column's device, or 0.
    std::atomic<std::size_t> row_count;  ///< Later rows have never been used.
    ChangedSettings changes;
  };

  /// A process locks the file while it joins or removes it, and may be stopped just then. A file
  /// that has no member yet is replaced, which such a process notices when it goes on.
  static std::string path_once_unlocked(const Token& group) {
    std::string path = registry_directory() / (beginning + std::string{group.view()} + ending);
    const auto is_locked = [&] {
      const Descriptor file = open_to_read(path);
      if (!file) return false;
      if (::flock(file.get(), LOCK_SH | LOCK_NB) != 0) return errno == EWOULDBLOCK;
      const detail::FileUnlock unlock{file.get()};
      return false;
    };
    for (const Time end = now() + std::chrono::seconds{1}; now() < end;) {
      if (!is_locked()) return path;
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    if (MemberFile::is_in_use(path)) {
      warn("waiting for " + path + ", which a stopped process of this program may have locked");
    } else {
      ::unlink(path.c_str());
    }
    return path;
  }

  static void clear(Row& row) noexcept {
    for (std::atomic<std::uint64_t>& counter : row) counter = 0;
  }

  [[nodiscard]] bool is_within(std::size_t column, std::uint64_t most) {
    return sum(column) <= most || charged(column) <= most;
  }

  /// With what dead members have left.
  [[nodiscard]] std::uint64_t sum(std::size_t column) const noexcept {
    std::uint64_t bytes = 0;
    const std::size_t count = table_.row_count;
    for (std::size_t slot = 0; slot < count; ++slot) bytes += table_.rows[slot][column];
    return bytes;
  }

  const pid_t pid_ = ::getpid();
  MemberFile file_;
  Table& table_ = *static_cast<Table*>(file_.data());
  Row& own_ = table_.rows.at(file_.own_slot());
  std::mutex clearing_;
};

}  // namespace vmm::run
