#pragma once

namespace vmm {

/// An object that is never destroyed, since programs call a stand-in while they exit.
template <class T>
T& immortal() {
  static T* const object = new T;
  return *object;
}

}  // namespace vmm
