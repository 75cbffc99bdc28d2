#include "support/faults.hpp"

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <iterator>
#include <stdexcept>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/error.hpp"

namespace vmm::test {
namespace {

std::atomic<Faults*> faults_in_force{nullptr};

std::string name_of_object(Object kind) {
  constexpr std::array names{"handle", "reservation", "mapping",    "registration",
                             "stream", "event",       "host handle"};
  return names.at(static_cast<std::size_t>(kind));
}

[[noreturn]] void throw_injected(Call call, std::size_t size, Location location) {
  const std::string text = "injected failure of Call " + std::to_string(static_cast<int>(call));
  switch (call) {
    case Call::create:
      throw OutOfMemory(location == Location::host ? Resource::host : Resource::device, text, size,
                        0, 2);
    case Call::reserve: throw OutOfMemory(Resource::address_space, text, size, 0, 2);
    case Call::register_host: throw OutOfMemory(Resource::host, text, size, 0, 2);
    default: detail::fail(Cause::driver, text, 999);
  }
}

}  // namespace

Faults::Faults(Machine machine) : machine_(machine) {
  Faults* none = nullptr;
  if (!faults_in_force.compare_exchange_strong(none, this)) {
    throw std::logic_error{"there is a Faults already"};
  }
}

Faults::~Faults() {
  faults_in_force = nullptr;
  for (const auto& entry : records_) {
    if (entry.second.clean_up) entry.second.clean_up();
  }
}

Faults& Faults::current() {
  Faults* faults = faults_in_force;
  if (faults == nullptr) throw std::logic_error{"a Faulty backend needs a Faults"};
  return *faults;
}

void Faults::fail_nth(std::size_t n) {
  const std::lock_guard lock{mutex_};
  all_.doomed.push_back(all_.calls + n);
}

void Faults::fail_nth(Call call, std::size_t n) {
  const std::lock_guard lock{mutex_};
  Kind& kind = kinds_.at(static_cast<std::size_t>(call));
  kind.doomed.push_back(kind.calls + n);
}

void Faults::fail_all(Call call) {
  const std::lock_guard lock{mutex_};
  kinds_.at(static_cast<std::size_t>(call)).broken = true;
}

void Faults::heal() {
  const std::lock_guard lock{mutex_};
  all_.doomed.clear();
  for (Kind& kind : kinds_) {
    kind.doomed.clear();
    kind.broken = false;
  }
}

void Faults::before(Call call, std::function<void()> hook) {
  const std::lock_guard lock{mutex_};
  kinds_.at(static_cast<std::size_t>(call)).hook = std::move(hook);
}

void Faults::set_memory(std::size_t bytes) {
  const std::lock_guard lock{mutex_};
  machine_.memory = bytes;
}

std::size_t Faults::calls() const {
  const std::lock_guard lock{mutex_};
  return all_.calls;
}

std::size_t Faults::calls(Call call) const {
  const std::lock_guard lock{mutex_};
  return kinds_.at(static_cast<std::size_t>(call)).calls;
}

std::size_t Faults::injected() const {
  const std::lock_guard lock{mutex_};
  return injected_;
}

std::size_t Faults::live(Object kind) const {
  const std::lock_guard lock{mutex_};
  std::size_t count = 0;
  for (const auto& entry : records_) count += entry.first.first == kind ? 1 : 0;
  return count;
}

std::size_t Faults::bytes(Object kind) const {
  const std::lock_guard lock{mutex_};
  return bytes_locked(kind);
}

std::optional<Access> Faults::access(const void* address, int device) const {
  const std::lock_guard lock{mutex_};
  const Record* mapping = around(Object::mapping, detail::address_of(address));
  if (mapping == nullptr) return std::nullopt;
  return mapping->access.contains(device) ? mapping->access.at(device) : Access::none;
}

std::optional<MemoryProperties> Faults::properties(const void* address) const {
  const std::lock_guard lock{mutex_};
  const Record* mapping = around(Object::mapping, detail::address_of(address));
  return mapping != nullptr ? std::optional{mapping->properties} : std::nullopt;
}

std::string Faults::leaks() const {
  const std::lock_guard lock{mutex_};
  std::map<Object, std::size_t> counts;
  for (const auto& [key, record] : records_) {
    if (!record.clean_up) ++counts[key.first];
  }
  std::string text = misuse_;
  for (const auto& [kind, count] : counts) {
    text += std::to_string(count) + " x " + name_of_object(kind) + "; ";
  }
  return text;
}

void Faults::enter(Call call, std::size_t size, Location location) {
  Kind& kind = kinds_.at(static_cast<std::size_t>(call));
  std::unique_lock lock{mutex_};
  if (const std::function<void()> hook = kind.hook) {
    lock.unlock();
    hook();
    lock.lock();
  }
  bool fails = kind.broken;
  for (Kind* counted : {&all_, &kind}) {
    if (std::erase(counted->doomed, ++counted->calls) != 0) fails = true;
  }
  if (!fails) return;
  ++injected_;
  throw_injected(call, size, location);
}

Faults::Key Faults::add_handle(std::size_t size, MemoryProperties properties) {
  const std::lock_guard lock{mutex_};
  const bool is_on_host = properties.location == Location::host;
  if (machine_.memory != unlimited && !is_on_host) {
    const std::size_t room = detail::excess(machine_.memory, bytes_locked(Object::handle));
    if (size > room) throw OutOfMemory(Resource::device, "create", size, room, 2);
  }
  const Key key{is_on_host ? Object::host_handle : Object::handle, ++last_handle_};
  records_[key] = {size, properties};
  return key;
}

void Faults::add(Key key, std::size_t size) {
  const std::lock_guard lock{mutex_};
  records_[key] = {size};
}

void Faults::add_mapping(std::uintptr_t address, std::size_t size, Key handle) {
  const std::lock_guard lock{mutex_};
  const auto memory = records_.find(handle);
  const Record* range = around(Object::reservation, address);
  const auto next = records_.lower_bound({Object::mapping, address});
  if (memory == records_.end() || memory->second.size != size || range == nullptr ||
      range != around(Object::reservation, address + size - 1) ||
      around(Object::mapping, address) != nullptr ||
      (next != records_.end() && next->first < Key{Object::mapping, address + size})) {
    misuse_ += "a map of a bad handle or at a bad place; ";
    return;
  }
  records_[{Object::mapping, address}] = {size, memory->second.properties};
}

void Faults::grant(std::uintptr_t address, std::size_t size, int device, Access access) {
  const std::lock_guard lock{mutex_};
  const auto mapping = records_.find({Object::mapping, address});
  if (mapping == records_.end() || mapping->second.size != size) {
    misuse_ += "access to what is not one whole mapping; ";
    return;
  }
  mapping->second.access[device] = access;
}

void Faults::destroy(Call call, Key key, const std::function<void()>& really) {
  try {
    enter(call);
  } catch (...) {
    const std::lock_guard lock{mutex_};
    // An unmap can be tried again, so what it leaves is a leak.
    if (key.first != Object::mapping && records_.contains(key)) records_[key].clean_up = really;
    throw;
  }
  remove(key);  // First, because another thread may be given the same address at once.
  really();
}

void Faults::remove(Key key) {
  const std::lock_guard lock{mutex_};
  const auto found = records_.find(key);
  if (found == records_.end()) {
    misuse_ += "the end of an unknown " + name_of_object(key.first) + "; ";
    return;
  }
  const auto next = records_.lower_bound({Object::mapping, key.second});
  if (key.first == Object::reservation && next != records_.end() &&
      next->first < Key{Object::mapping, key.second + found->second.size}) {
    misuse_ += "the end of a reservation that has mappings; ";
  }
  records_.erase(found);
}

MemoryInfo Faults::capped(MemoryInfo real) const {
  const std::lock_guard lock{mutex_};
  if (machine_.memory == unlimited) return real;
  return {detail::excess(machine_.memory, bytes_locked(Object::handle)), machine_.memory};
}

std::size_t Faults::bytes_locked(Object kind) const {
  std::size_t total = 0;
  for (const auto& [key, record] : records_) total += key.first == kind ? record.size : 0;
  return total;
}

const Faults::Record* Faults::around(Object kind, std::uintptr_t address) const {
  const auto after = records_.upper_bound({kind, address});
  if (after == records_.begin()) return nullptr;
  const auto& [key, record] = *std::prev(after);
  return key.first == kind && address - key.second < record.size ? &record : nullptr;
}

bool Trial::attempt(const std::function<void()>& operation) {
  for (const std::size_t n : doomed_) faults.fail_nth(n);
  try {
    operation();
  } catch (const Error& error) {
    faults.heal();
    if (std::string{error.what()}.find("injected") == std::string::npos) throw;
    return false;
  }
  faults.heal();
  return true;
}

void sweep(const SweepOptions& options, const std::function<void(Trial&)>& scenario) {
  for (std::size_t n = 1;; ++n) {
    for (std::size_t later = 0; later <= options.second_within; ++later) {
      INFO("failing calls " << n << " and " << n + later);
      Faults faults{options.machine};
      Trial trial{faults, {n, n + later}};
      scenario(trial);
      REQUIRE(faults.leaks() == "");  // NOLINT(readability-container-size-empty): this prints it.
      if (faults.injected() == 0) {
        REQUIRE(n > 1);
        return;
      }
      if (later != 0 && faults.injected() < 2) break;
    }
  }
}

}  // namespace vmm::test
