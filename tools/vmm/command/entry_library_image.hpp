#pragma once

// Makes the bytes of the entry library, an ELF file for x86-64, with no need of a linker.

#include <elf.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "command/exports.hpp"
#include "common/entry_library.hpp"

namespace vmm::run {

/// Each byte's address is its offset in the file. It has section headers, which the loader does not
/// need, because programs such as Triton link against the libcuda.so.1 that they find.
class EntryLibraryImage {
 public:
  /// The arguments are paths.
  EntryLibraryImage(const std::string& driver, const std::string& shim, const std::string& libvmm) {
    const Exports exports{driver};
    EntryLibrary description{.driver = FixedText<PATH_MAX>{driver},
                             .libvmm = FixedText<PATH_MAX>{libvmm},
                             .driver_imports_itself = exports.imports_itself() ? 1U : 0U};
    const Elf64_Word first_name = add_symbols(exports.names());
    description.export_count = static_cast<std::uint32_t>(exports.names().size());
    const Elf64_Word soname = add_string("libcuda.so.1");
    const Elf64_Word needed = add_string(shim);
    lay_out(description.export_count + EntryLibrary::spare_count);

    description.names_offset = distance(start(rodata), start(dynstr) + first_name);
    description.code_offset = distance(start(rodata), start(text));
    description.targets_offset = distance(start(rodata), start(got));
    put(start(rodata), description);
    bytes_.replace(start(dynstr), strings_.size(), strings_);
    put_symbols();
    put_hash_table();
    put_import();
    put_entry_points(exports.names());
    put_dynamic_section(soname, needed);
    put_headers();
  }

  [[nodiscard]] const std::string& bytes() const noexcept { return bytes_; }

 private:
  enum Section { none, gnu_hash, dynsym, dynstr, rela, rodata, text, dynamic, got, section_count };

  /// One that this library defines.
  struct Symbol {
    Elf64_Word name;
    std::uint32_t hash;
    Section section;
    std::size_t offset;
  };

  using SectionHeaders = std::array<Elf64_Shdr, section_count>;
  using Segments = std::array<Elf64_Phdr, 4>;
  using DynamicSection = std::array<Elf64_Dyn, 12>;

  static constexpr std::size_t page_size = 4096;
  static constexpr std::size_t target_count = EntryLibrary::target_count;
  /// Before it are the null symbol and the shim's function.
  static constexpr std::uint32_t first_defined = 2;

  // The loader looks here for every symbol of a program, and the filter turns nearly all away.
  struct HashTable {
    static constexpr std::uint32_t bucket_count = 256, filter_size = 256, filter_shift = 14;

    std::array<std::uint32_t, 4> header{bucket_count, first_defined, filter_size, filter_shift};
    std::array<std::uint64_t, filter_size> filter{};
    std::array<std::uint32_t, bucket_count> buckets{};
    // The hash of each symbol follows. Its lowest bit marks the last of a bucket.
  };

  static std::uint32_t hash_of(std::string_view name) {
    std::uint32_t hash = 5381;
    for (const char c : name) hash = hash * 33 + static_cast<unsigned char>(c);
    return hash;
  }

  static std::uint32_t bucket_of(const Symbol& symbol) {
    return symbol.hash % HashTable::bucket_count;
  }

  static std::int64_t distance(std::size_t from, std::size_t to) {
    return static_cast<std::int64_t>(to - from);
  }

  [[nodiscard]] std::size_t start(Section section) const { return sections_.at(section).sh_addr; }
  [[nodiscard]] std::size_t size(Section section) const { return sections_.at(section).sh_size; }

  template <class T>
  void put(std::size_t offset, const T& value) {
    bytes_.replace(offset, sizeof value, reinterpret_cast<const char*>(&value), sizeof value);
  }

  Elf64_Word add_string(std::string_view string) {
    const auto offset = static_cast<Elf64_Word>(strings_.size());
    strings_.append(string).push_back('\0');
    return offset;
  }

  /// Returns where the first function's name is among the strings.
  Elf64_Word add_symbols(std::span<const std::string> functions) {
    const auto add = [&](std::string_view name, Section section, std::size_t offset) {
      symbols_.push_back({add_string(name), hash_of(name), section, offset});
    };
    add(EntryLibrary::own_symbol, rodata, 0);
    const auto first_name = static_cast<Elf64_Word>(strings_.size());
    for (std::size_t i = 0; i < functions.size(); ++i) {
      add(functions[i], text, i * EntryLibrary::entry_point_size);
    }
    std::ranges::sort(symbols_, {}, bucket_of);
    return first_name;
  }

  void lay_out(std::size_t entry_point_count) {
    const auto describe = [&](Section section, std::string_view name, Elf64_Word type,
                              std::size_t bytes, Section link = none, std::size_t item_size = 0) {
      Elf64_Shdr& header = sections_.at(section);
      header.sh_name = add_string(name);
      header.sh_type = type;
      header.sh_flags = SHF_ALLOC;
      header.sh_size = bytes;
      header.sh_link = link;
      header.sh_addralign = 16;
      header.sh_entsize = item_size;
    };
    const std::size_t count = symbols_.size();
    describe(gnu_hash, ".gnu.hash", SHT_GNU_HASH, sizeof(HashTable) + 4 * count, dynsym);
    describe(dynsym, ".dynsym", SHT_DYNSYM, (first_defined + count) * sizeof(Elf64_Sym), dynstr,
             sizeof(Elf64_Sym));
    describe(dynstr, ".dynstr", SHT_STRTAB, 0);
    describe(rela, ".rela.dyn", SHT_RELA, target_count * sizeof(Elf64_Rela), dynsym,
             sizeof(Elf64_Rela));
    describe(rodata, ".rodata", SHT_PROGBITS, sizeof(EntryLibrary));
    describe(text, ".text", SHT_PROGBITS, entry_point_count * EntryLibrary::entry_point_size);
    describe(dynamic, ".dynamic", SHT_DYNAMIC, sizeof(DynamicSection), dynstr, sizeof(Elf64_Dyn));
    describe(got, ".got", SHT_PROGBITS, target_count * sizeof(Elf64_Addr));
    sections_[dynstr].sh_size = strings_.size();
    sections_[dynsym].sh_info = 1;  // The first symbol that is not local.
    sections_[text].sh_flags |= SHF_EXECINSTR;
    sections_[dynamic].sh_flags |= SHF_WRITE;
    sections_[got].sh_flags |= SHF_WRITE;

    std::size_t end = sizeof(Elf64_Ehdr) + sizeof(Segments);
    for (Elf64_Shdr& header : std::span{sections_}.subspan(1)) {
      const std::size_t alignment = header.sh_type == SHT_DYNAMIC ? page_size : header.sh_addralign;
      header.sh_addr = header.sh_offset = round_up(end, alignment);
      end = header.sh_addr + header.sh_size;
    }
    bytes_.resize(end + sizeof sections_);
  }

  [[nodiscard]] std::size_t target(std::size_t index) const {
    return start(got) + index * sizeof(Elf64_Addr);
  }

  /// The loader sets every target to the shim's function.
  void put_import() {
    put(start(dynsym) + sizeof(Elf64_Sym),
        Elf64_Sym{import_, ELF64_ST_INFO(STB_GLOBAL, STT_FUNC), STV_DEFAULT, SHN_UNDEF, 0, 0});
    for (std::size_t i = 0; i < target_count; ++i) {
      put(start(rela) + i * sizeof(Elf64_Rela),
          Elf64_Rela{target(i), ELF64_R_INFO(1, R_X86_64_GLOB_DAT), 0});
    }
  }

  void put_symbols() {
    std::size_t place = start(dynsym) + first_defined * sizeof(Elf64_Sym);
    for (const auto& [name, hash, section, offset] : symbols_) {
      const bool is_code = section == text;
      const unsigned char kind =
          is_code ? ELF64_ST_INFO(STB_GLOBAL, STT_FUNC) : ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT);
      put(place, Elf64_Sym{name, kind, STV_DEFAULT, static_cast<Elf64_Section>(section),
                           start(section) + offset,
                           is_code ? EntryLibrary::entry_point_size : size(section)});
      place += sizeof(Elf64_Sym);
    }
  }

  void put_hash_table() {
    HashTable table;
    for (std::uint32_t i = 0; i < symbols_.size(); ++i) {
      const std::uint32_t hash = symbols_[i].hash;
      const std::uint32_t bucket = bucket_of(symbols_[i]);
      for (const std::uint32_t bit : {hash, hash >> HashTable::filter_shift}) {
        table.filter.at(hash / 64 % HashTable::filter_size) |= std::uint64_t{1} << bit % 64;
      }
      if (table.buckets.at(bucket) == 0) table.buckets.at(bucket) = first_defined + i;
      const bool is_last = i + 1 == symbols_.size() || bucket_of(symbols_[i + 1]) != bucket;
      put(start(gnu_hash) + sizeof table + i * sizeof hash, is_last ? hash | 1U : hash & ~1U);
    }
    put(start(gnu_hash), table);
  }

  void put_entry_points(std::span<const std::string> functions) {
    constexpr std::array<std::uint8_t, EntryLibrary::entry_point_size> code{
        0xb8, 0,    0,    0,    0,     // mov $number, %eax
        0x66, 0x0f, 0x6e, 0xd0,        // movd %eax, %xmm2
        0xff, 0x25, 0,    0,    0, 0,  // jmp *target(%rip)
        0xcc};                         // int3
    for (std::uint32_t number = 0; number < size(text) / code.size(); ++number) {
      const std::size_t place = start(text) + number * code.size();
      const std::size_t index = number < functions.size()
                                    ? EntryLibrary::target_index_of(functions[number])
                                    : target_count - 1;
      put(place, code);
      put(place + 1, number);
      put(place + 11, static_cast<std::int32_t>(distance(place + 15, target(index))));
    }
  }

  void put_dynamic_section(Elf64_Word soname, Elf64_Word needed) {
    put(start(dynamic), DynamicSection{{{DT_NEEDED, {needed}},
                                        {DT_SONAME, {soname}},
                                        {DT_GNU_HASH, {start(gnu_hash)}},
                                        {DT_SYMTAB, {start(dynsym)}},
                                        {DT_SYMENT, {sizeof(Elf64_Sym)}},
                                        {DT_STRTAB, {start(dynstr)}},
                                        {DT_STRSZ, {size(dynstr)}},
                                        {DT_RELA, {start(rela)}},
                                        {DT_RELASZ, {size(rela)}},
                                        {DT_RELAENT, {sizeof(Elf64_Rela)}},
                                        {DT_FLAGS_1, {DF_1_NODELETE}},
                                        {DT_NULL, {0}}}});
  }

  void put_headers() {
    const auto segment = [](Elf64_Word type, Elf64_Word rights, std::size_t from, std::size_t to) {
      const std::size_t alignment = type == PT_LOAD ? page_size : 16;
      return Elf64_Phdr{type, rights, from, from, from, to - from, to - from, alignment};
    };
    const std::size_t end = start(got) + size(got);
    put(0, Elf64_Ehdr{
               .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
               .e_type = ET_DYN,
               .e_machine = EM_X86_64,
               .e_version = EV_CURRENT,
               .e_entry = 0,
               .e_phoff = sizeof(Elf64_Ehdr),
               .e_shoff = end,
               .e_flags = 0,
               .e_ehsize = sizeof(Elf64_Ehdr),
               .e_phentsize = sizeof(Elf64_Phdr),
               .e_phnum = std::tuple_size_v<Segments>,
               .e_shentsize = sizeof(Elf64_Shdr),
               .e_shnum = section_count,
               .e_shstrndx = dynstr});
    put(sizeof(Elf64_Ehdr),
        Segments{segment(PT_LOAD, PF_R | PF_X, 0, start(text) + size(text)),
                 segment(PT_LOAD, PF_R | PF_W, start(dynamic), end),
                 segment(PT_DYNAMIC, PF_R | PF_W, start(dynamic), start(dynamic) + size(dynamic)),
                 segment(PT_GNU_STACK, PF_R | PF_W, 0, 0)});  // Or stacks would be executable.
    put(end, sections_);
  }

  std::string strings_{'\0'};  // The names of the sections are here too.
  std::vector<Symbol> symbols_;
  Elf64_Word import_ = add_string(EntryLibrary::shim_symbol);
  SectionHeaders sections_{};
  std::string bytes_;
};

}  // namespace vmm::run
