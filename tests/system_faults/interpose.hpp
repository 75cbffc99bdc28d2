#pragma once

#include <cstddef>

// This executable replaces `operator new` and some of libc, so that they can fail.

namespace vmm::test {

enum class Service { heap, thread, mmap, file };

/// Fails the `n`th use of a service from now, on whichever thread.
void fail_nth_use(Service service, std::size_t n);
/// Disarms it, and returns whether it had failed.
bool stop_failing();

}  // namespace vmm::test
