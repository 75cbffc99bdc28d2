"""The Conan 2 recipe. The package is what `cmake --install` gives: see docs/building.md."""

import re
from pathlib import Path

from conan import ConanFile
from conan.errors import ConanInvalidConfiguration
from conan.tools.build import check_min_cppstd
from conan.tools.cmake import CMake, CMakeToolchain, cmake_layout
from conan.tools.files import copy


class VmmConan(ConanFile):
    name = "vmm"
    description = "GPU virtual memory for inference engines"
    license = "Apache-2.0"
    package_type = "header-library"
    settings = ("os", "arch", "compiler", "build_type")
    exports_sources = ("CMakeLists.txt", "LICENSE", "cmake/*", "include/*", "src/*")

    def set_version(self) -> None:
        project = (Path(self.recipe_folder) / "CMakeLists.txt").read_text()
        self.version = re.findall(r"project\(vmm VERSION ([0-9.]+)", project)[0]

    def validate(self) -> None:
        if self.settings.os != "Linux":
            raise ConanInvalidConfiguration("vmm needs Linux")
        check_min_cppstd(self, 20)

    def package_id(self) -> None:
        self.info.clear()

    def layout(self) -> None:
        cmake_layout(self)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables.update(VMM_BUILD_TESTS=False, VMM_BUILD_EXAMPLES=False)
        toolchain.generate()

    def build(self) -> None:
        CMake(self).configure()

    def package(self) -> None:
        CMake(self).install()
        copy(self, "LICENSE", self.source_folder, Path(self.package_folder) / "licenses")

    def package_info(self) -> None:
        # CMake must read vmm's own package, which chooses the backend and has vmm::compiled.
        self.cpp_info.set_property("cmake_find_mode", "none")
        self.cpp_info.builddirs = ["share/cmake/vmm"]
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
        self.cpp_info.system_libs = ["dl", "pthread"]
