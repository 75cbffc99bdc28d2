#pragma once

#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

namespace vmm::torch {

/// A shared library as it is loaded.
class LoadedLibrary {
 public:
  explicit LoadedLibrary(const void* address) : address_(reinterpret_cast<ElfW(Addr)>(address)) {
    const auto take_if_it = [](dl_phdr_info* info, std::size_t /*size*/, void* argument) {
      auto& self = *static_cast<LoadedLibrary*>(argument);
      self.base_ = info->dlpi_addr;
      self.headers_ = {info->dlpi_phdr, info->dlpi_phnum};
      return self.has(PT_LOAD, self.address_) ? 1 : 0;
    };
    if (::dl_iterate_phdr(take_if_it, this) == 0) throw std::runtime_error{"no such library"};
  }

  /// Given the name and the address of an import, it returns a replacement, or null.
  using Choose = std::function<void*(std::string_view, void*)>;

  /// Sends the library's calls of imported functions to their replacements. False if none has one.
  bool redirect(const Choose& choose) const {  // NOLINT(modernize-use-nodiscard)
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic_entry(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(dynamic_entry(DT_STRTAB));
    bool found = false;
    // A build with -fno-plt has its entry in the second table.
    for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
      const std::span relocations{reinterpret_cast<const ElfW(Rela)*>(dynamic_entry(table)),
                                  dynamic_entry(size) / sizeof(ElfW(Rela))};
      for (const ElfW(Rela) & relocation : relocations) {
        const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
        if (symbol.st_name == 0 || symbol.st_shndx != SHN_UNDEF) continue;
        const ElfW(Addr) slot = base_ + relocation.r_offset;
        void* const replacement = choose(names + symbol.st_name, *reinterpret_cast<void**>(slot));
        if (replacement == nullptr) continue;
        write(slot, replacement);
        found = true;
      }
    }
    return found;
  }

 private:
  [[nodiscard]] bool has(ElfW(Word) type, ElfW(Addr) address) const {
    return std::ranges::any_of(headers_, [&](const ElfW(Phdr) & header) {
      return header.p_type == type && address - base_ - header.p_vaddr < header.p_memsz;
    });
  }

  /// Zero if there is none. glibc has added the base to those that are addresses.
  [[nodiscard]] ElfW(Addr) dynamic_entry(int tag) const {
    const auto header = std::ranges::find(headers_, ElfW(Word){PT_DYNAMIC}, &ElfW(Phdr)::p_type);
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(base_ + header->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_ptr : 0;
  }

  void write(ElfW(Addr) slot, void* value) const {
    const auto page_size = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const ElfW(Addr) page = slot - (slot % page_size);
    const bool is_read_only = has(PT_GNU_RELRO, page + page_size - 1);
    const auto protect = [&](int access) {
      if (!is_read_only || ::mprotect(reinterpret_cast<void*>(page), page_size, access) == 0)
        return;
      throw std::system_error{errno, std::generic_category(), "mprotect"};
    };
    protect(PROT_READ | PROT_WRITE);
    *reinterpret_cast<void**>(slot) = value;
    protect(PROT_READ);
  }

  ElfW(Addr) address_;
  ElfW(Addr) base_ = 0;
  std::span<const ElfW(Phdr)> headers_;
};

}  // namespace vmm::torch
