#pragma once

#include "convert.hpp"
#include "vmm.h"

namespace vmm::python {

inline Ref dictionary_of(const vmm_report& report) {
  return dictionary_of({{"released_bytes", report.released_bytes},
                        {"restored_bytes", report.restored_bytes},
                        {"kept_bytes", report.kept_bytes},
                        {"saved_bytes", report.saved_bytes},
                        {"loaded_bytes", report.loaded_bytes},
                        {"hoarded_bytes", report.hoarded_bytes},
                        {"wait_seconds", report.wait_seconds},
                        {"scan_seconds", report.scan_seconds},
                        {"pin_seconds", report.pin_seconds},
                        {"copy_seconds", report.copy_seconds},
                        {"map_seconds", report.map_seconds},
                        {"total_seconds", report.total_seconds}});
}

}  // namespace vmm::python
