// Stands between one of Paddle's libraries and a function that it calls by name.
//
// Paddle has no hook in these places, only flags, and a flag would also change what runs on the
// CPU.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>

namespace shim {

class Library {
 public:
  using Slots = std::map<std::string, uintptr_t>;

  explicit Library(const char *name) : name_(name), handle_(dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {
    if (!handle_) throw std::runtime_error(name_ + " is not loaded");
  }

  template <typename Function>
  void find(const char *symbol, Function *&function) const {
    function = reinterpret_cast<Function *>(dlsym(handle_, symbol));
    if (!function) throw std::runtime_error(name_ + " lacks " + symbol);
  }

  // The library's calls of `symbol` go to `replacement`, which can still call `original`.
  template <typename Function>
  void interpose(const char *symbol, Function *replacement, Function *&original) const {
    find(symbol, original);
    Slots found = slots(symbol);
    if (!found.count(symbol)) throw std::runtime_error(name_ + " does not call " + symbol);
    uintptr_t slot = found[symbol], page = slot & -sysconf(_SC_PAGESIZE);
    if (mprotect(reinterpret_cast<void *>(page), 1, PROT_READ | PROT_WRITE)) {
      throw std::runtime_error(name_ + " cannot be relinked: " + std::strerror(errno));
    }
    *reinterpret_cast<Function **>(slot) = replacement;
  }

  // The library's global offset table, for the functions whose symbols start with `prefix`.
  Slots slots(const char *prefix) const {
    link_map *map;
    dlinfo(handle_, RTLD_DI_LINKMAP, &map);
    uintptr_t tags[DT_NUM] = {};
    for (const Elf64_Dyn *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
      if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    }
    auto *calls = reinterpret_cast<const Elf64_Rela *>(tags[DT_JMPREL]);
    auto *symbols = reinterpret_cast<const Elf64_Sym *>(tags[DT_SYMTAB]);
    auto *names = reinterpret_cast<const char *>(tags[DT_STRTAB]);
    Slots found;
    for (size_t i = 0, length = std::strlen(prefix); i < tags[DT_PLTRELSZ] / sizeof *calls; i++) {
      const char *symbol = names + symbols[ELF64_R_SYM(calls[i].r_info)].st_name;
      if (!std::strncmp(symbol, prefix, length)) found[symbol] = map->l_addr + calls[i].r_offset;
    }
    return found;
  }

 private:
  std::string name_;
  void *handle_;
};

}  // namespace shim
