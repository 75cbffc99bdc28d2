// The least that a library in front of the driver can cost a launch. It wraps `cuLaunchKernel`
// alone, and only counts the launches. command.py preloads it as libcuda.so.1.

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

// NOLINTBEGIN(readability-identifier-naming)

typedef int LookUp(const char*, void**, int, uint64_t, void*);
typedef int Launch(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void*, void**, void**);

enum { per_thread_stream = 2 };  // CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
static Launch* real_launch;
// One write before each launch and one after it, like the shim's gate. command.py reads the second.
volatile long launches_begun;
volatile long launches_ended;

static int launch(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                  unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                  void** parameters, void** extra) {
  ++launches_begun;
  const int result = real_launch(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                 shared_bytes, stream, parameters, extra);
  ++launches_ended;
  return result;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                        void* status) {
  LookUp* const real_look_up = (LookUp*)dlsym(RTLD_NEXT, "cuGetProcAddress_v2");
  const int result = real_look_up(name, function, version, flags, status);
  if (result != 0 || *function == NULL) return result;
  if (strcmp(name, "cuGetProcAddress") == 0 && version >= 12000) {
    *function = (void*)cuGetProcAddress_v2;
  } else if (strcmp(name, "cuLaunchKernel") == 0 && (flags & per_thread_stream) == 0) {
    real_launch = (Launch*)*function;
    *function = (void*)launch;
  }
  return result;
}

// NOLINTEND(readability-identifier-naming)
