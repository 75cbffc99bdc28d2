// The library behind vmm::compiled.

#include "vmm/implementation.hpp"
