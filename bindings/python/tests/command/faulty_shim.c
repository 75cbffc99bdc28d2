// A shim with one fault, which FAULT names. It links the driver by its path, so a search for any
// other function finds the driver's.

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(readability-identifier-naming, concurrency-mt-unsafe)

#ifndef DRIVER
#define DRIVER ""  // The test gives its path.
#endif

typedef int (*Function)(uint64_t, uint64_t, uint64_t, uint64_t);

static Function real(const char* name) { return (Function)dlsym(dlopen(DRIVER, RTLD_NOW), name); }

static int has_fault(const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

int cuMemcpyAsync(uint64_t target, uint64_t source, uint64_t size, uint64_t stream) {
  const int status = real("cuMemcpyAsync")(target, source, size, stream);
  if (has_fault("bytes") && status == 0 && size == 1 << 20) {
    real("cuMemsetD8Async")(source + size / 3, 0, 1, stream);
  }
  return status;
}

int cuMemGetAddressRange_v2(uint64_t start, uint64_t* size, uint64_t address) {
  const int status = real("cuMemGetAddressRange_v2")(start, (uint64_t)size, address, 0);
  if (has_fault("answer") && status == 0 && size != NULL) *size += 256;
  return status;
}

int cuMemFree_v2(uint64_t address) {
  const int status = real("cuMemFree_v2")(address, 0, 0, 0);
  if (has_fault("crash") && status != 0) abort();
  return has_fault("status") ? 0 : status;
}

// NOLINTEND(readability-identifier-naming, concurrency-mt-unsafe)
