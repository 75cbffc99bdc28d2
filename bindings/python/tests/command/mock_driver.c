// A driver and an NVML in one, with what the stand-in lacks: functions of a later release, a use of
// its own exports through the loader, a MIG instance, and a CUDA order that is not NVML's.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(readability-identifier-naming, concurrency-mt-unsafe)

// A device is its number here and in NVML, and the last byte of its UUID. Device 2 is the instance.
enum { instance = 2 };
static const char* const instance_name = "MIG-00000000-0000-0000-0000-000000000002";
static int is_initialised;

static int visible_devices(int* devices) {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  const int first = getenv("CUDA_DEVICE_ORDER") != NULL ? 0 : 1;
  if (list == NULL) list = "0,1";
  if (strcmp(list, instance_name) == 0) {
    devices[0] = instance;
    return 1;
  }
  int count = 0;
  for (; *list != '\0' && count < 2; ++list) {
    if (*list != ',') devices[count++] = (*list - '0') ^ first;
  }
  return count;
}

int cuInit(unsigned flags) {
  int devices[2];
  is_initialised = flags == 0;
  return visible_devices(devices) > 0 ? 0 : 100;
}

int cuIsInitialised(void) { return is_initialised; }

int cuDeviceGetCount(int* count) {
  int devices[2];
  *count = visible_devices(devices);
  return 0;
}

int cuDeviceGetUuid_v2(char* bytes, int ordinal) {
  int devices[2] = {0};
  visible_devices(devices);
  memset(bytes, 0, 16);
  bytes[15] = (char)devices[ordinal];
  return 0;
}

int cuDeviceTotalMem_v2(size_t* bytes, int ordinal) {
  *bytes = (size_t)1 << 30;
  return ordinal < 0;
}

int cuDeviceGetAttribute(int* value) {
  *value = 1;
  return 0;
}

int cuMemGetAllocationGranularity(size_t* bytes) {
  *bytes = (size_t)2 << 20;
  return 0;
}

int cuFromTheFuture(long* sum, long a, long b, long c, long d, long e, long f, long g, float h,
                    float i) {
  *sum = a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * (long)h + 9 * (long)i;
  return 42;
}

int cuMemFree_v9(void) { return 43; }

static int not_exported() { return 44; }

/// It sees the whole device, unless its call comes to the shim.
int cuOwnTotal(size_t* bytes) { return cuDeviceTotalMem_v2(bytes, 0); }

int cuGetProcAddress(const char* name, int (**function)(), int version, uint64_t flags) {
  *function = strcmp(name, "cuDeviceTotalMem") == 0 ? cuDeviceTotalMem_v2 : not_exported;
  return version == 0 || flags != 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return 0;
}

int nvmlDeviceGetUUID(int device, char* text, unsigned size) {
  snprintf(text, size, "%s-00000000-0000-0000-0000-%012d", device == instance ? "MIG" : "GPU",
           device);
  return 0;
}

int nvmlDeviceGetMemoryInfo(int device, unsigned long long* bytes) {
  bytes[0] = bytes[1] = 1 << 30;
  bytes[2] = 0;
  return device > instance;
}

// NOLINTEND(readability-identifier-naming, concurrency-mt-unsafe)
