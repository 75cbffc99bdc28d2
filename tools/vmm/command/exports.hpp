#pragma once

#include <elf.h>
#include <fcntl.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/system.hpp"

namespace vmm::run {

/// The functions that a shared library exports, read from its file.
class Exports {
 public:
  explicit Exports(std::string path)
      : path_(std::move(path)), file_(checked(::open(path_.c_str(), O_RDONLY | O_CLOEXEC), path_)) {
    const Elf64_Ehdr header = read<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr)).at(0);
    const auto sections = read<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    const auto table = std::ranges::find(sections, SHT_DYNSYM, &Elf64_Shdr::sh_type);
    if (table == sections.end() || table->sh_link >= sections.size()) fail();
    const auto symbols = read<Elf64_Sym>(*table);
    std::vector<char> strings = read<char>(sections[table->sh_link]);
    strings.push_back('\0');
    for (const Elf64_Sym& symbol : symbols) {
      if (is_export(symbol)) names_.emplace_back(&strings.at(symbol.st_name));
    }
    for (const Elf64_Shdr& section : sections) {
      if (section.sh_type != SHT_RELA || (section.sh_flags & SHF_ALLOC) == 0) continue;
      imports_itself_ |= std::ranges::any_of(read<Elf64_Rela>(section), [&](const auto& use) {
        return is_export(symbols.at(ELF64_R_SYM(use.r_info)));
      });
    }
  }

  [[nodiscard]] const std::vector<std::string>& names() const noexcept { return names_; }

  /// Whether it leaves a use of one of them to the loader, which may find another library's.
  [[nodiscard]] bool imports_itself() const noexcept { return imports_itself_; }

 private:
  static bool is_export(const Elf64_Sym& symbol) {
    const int type = ELF64_ST_TYPE(symbol.st_info);
    return (type == STT_FUNC || type == STT_GNU_IFUNC) && symbol.st_shndx != SHN_UNDEF &&
           ELF64_ST_BIND(symbol.st_info) != STB_LOCAL;
  }

  [[noreturn]] void fail() const {
    throw std::runtime_error{"cannot read the table of symbols in " + path_};
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(Elf64_Off offset, std::size_t bytes) const {
    if (bytes % sizeof(T) != 0 || std::cmp_greater(bytes, ::lseek(file_.get(), 0, SEEK_END)))
      fail();
    std::vector<T> items(bytes / sizeof(T));
    const ssize_t got = ::pread(file_.get(), items.data(), bytes, static_cast<off_t>(offset));
    if (std::cmp_not_equal(got, bytes)) fail();
    return items;
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(const Elf64_Shdr& section) const {
    return read<T>(section.sh_offset, section.sh_size);
  }

  std::string path_;
  Descriptor file_;
  std::vector<std::string> names_;
  bool imports_itself_ = false;
};

}  // namespace vmm::run
