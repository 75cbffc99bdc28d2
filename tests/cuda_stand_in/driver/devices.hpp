#pragma once

namespace vmm::cuda_stand_in {

/// The device of the thread's current context. Refuses if there is none.
int current_device();

void require_device(int ordinal);

}  // namespace vmm::cuda_stand_in
