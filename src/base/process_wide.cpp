// How the libraries of a process find its one table of objects.
//
// The dynamic linker cannot be relied on to merge them: a program exports nothing without -rdynamic, and a
// version script or RTLD_LOCAL hides what a library has. So each library has a private anchor and an ELF note
// that points at it, and finds the others' anchors by reading their notes.

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdint>
#include <cupool/detail/base/process_wide.hpp>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#define CUPOOL_DETAIL_QUOTED(text) #text
#define CUPOOL_DETAIL_QUOTE(macro) CUPOOL_DETAIL_QUOTED(macro)
#define CUPOOL_DETAIL_ANCHOR "cupool_anchor_" CUPOOL_DETAIL_QUOTE(CUPOOL_ABI)

// The note is named after the anchor, and holds the distance to it, which needs no relocation at load time.
// clang-format off
#ifndef __CUDA_ARCH__
__asm__(".hidden " CUPOOL_DETAIL_ANCHOR "\n"
        ".comm " CUPOOL_DETAIL_ANCHOR ", 8, 8\n"
        ".pushsection .note.cupool, \"a\", %note\n"
        ".balign 4\n"
        ".long 2f - 1f, 4, 1\n"
        "1: .asciz \"" CUPOOL_DETAIL_ANCHOR "\"\n"
        "2: .balign 4\n"
        ".long " CUPOOL_DETAIL_ANCHOR " - .\n"
        ".popsection\n");
#endif
// clang-format on

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct process_table {
  std::recursive_mutex mutex;  ///< One object's constructor may ask for another.
  std::map<std::string, void*> objects;
};

using anchor = std::atomic<process_table*>;
CUPOOL_HIDDEN extern anchor this_librarys_anchor __asm__(CUPOOL_DETAIL_ANCHOR);

/// Null if the library has no anchor for this layout, or has not used it yet.
CUPOOL_HIDDEN inline process_table* table_of(const dl_phdr_info& library) noexcept {
  constexpr std::string_view name{CUPOOL_DETAIL_ANCHOR, sizeof CUPOOL_DETAIL_ANCHOR};
  const auto padded = [](std::size_t bytes) { return (bytes + 3) / 4 * 4; };
  for (int i = 0; i < library.dlpi_phnum; ++i) {
    const auto& notes = library.dlpi_phdr[i];
    if (notes.p_type != PT_NOTE || notes.p_align != 4) continue;
    const std::uintptr_t end = library.dlpi_addr + notes.p_vaddr + notes.p_memsz;
    for (std::uintptr_t at = end - notes.p_memsz; at + sizeof(ElfW(Nhdr)) <= end;) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(at);
      const std::string_view found{reinterpret_cast<const char*>(at + sizeof note), note.n_namesz};
      const std::uintptr_t content = at + sizeof note + padded(note.n_namesz);
      at = content + padded(note.n_descsz);
      if (at <= end && found == name) {
        return reinterpret_cast<anchor*>(content + *reinterpret_cast<const std::int32_t*>(content))->load();
      }
    }
  }
  return nullptr;
}

/// Gives `own` the table that any other library has, or a new one.
CUPOOL_HIDDEN inline process_table& attach(anchor& own) noexcept {
  if (process_table* const table = own) return *table;
  // The loader holds a recursive lock around each walk, so the outer one lets only one thread search at a
  // time.
  dl_iterate_phdr(
      [](dl_phdr_info*, std::size_t, void* target) {
        process_table* table = nullptr;
        dl_iterate_phdr(
            [](dl_phdr_info* library, std::size_t, void* found) -> int {
              return (*static_cast<process_table**>(found) = table_of(*library)) != nullptr;
            },
            static_cast<void*>(&table));
        // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): see `process_wide`.
        *static_cast<anchor*>(target) = table != nullptr ? table : new process_table;
        return 1;
      },
      &own);
  return *own;
}

void keep_loaded(const void* address) noexcept {
  Dl_info library{};
  if (dladdr(address, &library) == 0) return;
  if (void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)) dlclose(handle);
}

void* find_or_make(const char* name, void* (*make)()) noexcept {
  process_table& table = attach(this_librarys_anchor);
  const std::lock_guard lock{table.mutex};
  void*& object = table.objects[name];
  if (object == nullptr) object = make();
  return object;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
