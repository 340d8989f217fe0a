// Raises torch.OutOfMemoryError from a library that is not linked to PyTorch.
//
// The type matters beyond Python: PyTorch's convolutions catch it to try an algorithm with a smaller
// workspace.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <typeinfo>

namespace cupool::python {

/// Throws c10::OutOfMemoryError, which is a c10::Error with no members of its own. If the loaded PyTorch
/// lacks the symbols for that, throws what it turns into a RuntimeError.
[[noreturn]] inline void throw_torch_out_of_memory(const std::string& message) {
  struct source_location {
    const char* function;
    const char* file;
    std::uint32_t line;
  };
  using constructor = void (*)(void* self, source_location, std::string);
  constexpr std::size_t room_for_error = 4096;  // It takes 128 bytes in PyTorch 2.11.

  void* const library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error{message};
  const auto construct = reinterpret_cast<constructor>(dlsym(
      library, "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  auto* const type = static_cast<std::type_info*>(dlsym(library, "_ZTIN3c1016OutOfMemoryErrorE"));
  auto* const vtable = static_cast<void**>(dlsym(library, "_ZTVN3c1016OutOfMemoryErrorE"));
  dlclose(library);
  if (construct == nullptr || type == nullptr || vtable == nullptr) throw std::runtime_error{message};

  void* const error = abi::__cxa_allocate_exception(room_for_error);
  try {
    construct(error, {"allocate", "cupool", 0}, message);
  } catch (...) {
    abi::__cxa_free_exception(error);
    throw;
  }
  // In the Itanium ABI, an object points past its vtable's offset and type entries.
  *static_cast<void***>(error) = vtable + 2;
  abi::__cxa_throw(error, type, [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace cupool::python
