#include "support/work.hpp"

#include <atomic>
#include <stdexcept>

#include "support/bytes.hpp"
#include "support/job.hpp"

namespace vmm::test {
namespace {

constexpr std::size_t signal_count = std::size_t{1} << 16U;

Signal* all_signals() {
  static Signal* const signals = start_backend(signal_count);
  return signals;
}

/// Never reused, since work may outlive whatever queued it.
Signal* fresh_signal() {
  static std::atomic<std::size_t> taken{0};
  const std::size_t index = taken++;
  if (index >= signal_count) throw std::length_error{"the tests have used up their signals"};
  return all_signals() + index;
}

void submit_job(NativeStream stream, const Job& job) {
  prepare_work();
  enqueue(stream, job);
}

void wait_on_cpu(const Job& job) {
  using Clock = std::chrono::steady_clock;
  const std::chrono::nanoseconds time{job.nanoseconds};
  if (job.signal == nullptr) return std::this_thread::sleep_for(time);
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
    if (std::atomic_ref{job.signal->open} != 0) return;
    std::this_thread::sleep_for(std::chrono::microseconds{100});
  }
  std::atomic_ref{job.signal->expired} = 1;
}

}  // namespace

void run_on_cpu(const Job& job) {
  switch (job.kind) {
    case Job::Kind::write: return fill_pattern({job.data, job.size}, job.seed);
    case Job::Kind::wait: return wait_on_cpu(job);
    case Job::Kind::fault: throw std::runtime_error{"a fault that the test asked for"};
    case Job::Kind::check:
      // Relaxed, or counting would order the streams in the eyes of ThreadSanitizer.
      if (!same_bytes({job.data, job.size}, pattern(job.size, job.seed))) {
        std::atomic_ref{job.signal->wrong}.fetch_add(1, std::memory_order_relaxed);
      }
      std::atomic_ref{job.signal->finished}.fetch_add(1, std::memory_order_relaxed);
  }
}

void prepare_work() { static_cast<void>(all_signals()); }

void write_pattern(NativeStream stream, void* data, std::size_t size, std::uint64_t seed) {
  submit_job(stream, {Job::Kind::write, static_cast<std::byte*>(data), size, seed});
}

void delay(NativeStream stream, std::chrono::microseconds time) {
  submit_job(stream, {.nanoseconds = static_cast<std::uint64_t>(time.count()) * 1000});
}

void fault(NativeStream stream) { submit_job(stream, {Job::Kind::fault}); }

Checker::Checker() : signal_(fresh_signal()) {}

void Checker::check(NativeStream stream, const void* data, std::size_t size,
                    std::uint64_t seed) const {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
  submit_job(stream, {Job::Kind::check, bytes, size, seed, signal_});
}

std::size_t Checker::mismatches() const { return std::atomic_ref{signal_->wrong}; }

std::size_t Checker::finished() const { return std::atomic_ref{signal_->finished}; }

Gate::Gate(NativeStream stream) : signal_(fresh_signal()) {
  submit_job(stream, {.signal = signal_, .nanoseconds = gate_seconds() * 1'000'000'000});
}

Gate::~Gate() {
  open();
  if (opener_.joinable()) opener_.join();
}

void Gate::open() { std::atomic_ref{signal_->open} = 1; }

void Gate::open_after(std::chrono::milliseconds time) {
  opener_ = std::thread{[this, time] {
    std::this_thread::sleep_for(time);
    open();
  }};
}

bool Gate::is_closed() const {
  return std::atomic_ref{signal_->open} == 0 && std::atomic_ref{signal_->expired} == 0;
}

}  // namespace vmm::test
