// Names for the frames of a stack. The loader knows the exported functions, and binutils' addr2line the
// others, with their lines.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <cupool/detail/base/descriptor.hpp>
#include <cupool/detail/base/text.hpp>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "../base/mutex.hpp"
#include "stack.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What the program prints. Empty if it cannot be started.
inline std::string output_of(std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const unique_fd from_child{ends[0]};
  pid_t child = 0;
  {
    const unique_fd to_parent{ends[1]};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, to_parent.get(), STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    const int error = posix_spawnp(&child, arguments[0], &files, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) return {};
  }
  std::string text;
  std::array<char, 4096> part{};
  while (const ssize_t size =
             std::max<ssize_t>(TEMP_FAILURE_RETRY(::read(from_child.get(), part.data(), part.size())), 0))
    text.append(part.data(), static_cast<std::size_t>(size));
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  return text;
}

/// Thread-safe.
class symbol_table {
 public:
  static constexpr const char* process_wide_name = "symbols";

  /// Without cupool's own frames, and without the interpreter's below those of its program.
  std::vector<std::string> lines_of(const call_stack& stack) {
    const mutex_lock lock{mutex_};
    look_up(stack);
    std::vector<std::string> lines;
    for (const char* line : stack.interpreted) {
      if (line != nullptr) lines.emplace_back(line);
    }
    const std::size_t interpreted = lines.size();
    for (const std::uintptr_t address : stack.native) {
      if (address == 0) break;
      for (const function& one : known_[address]) {
        if (interpreted != 0 && one.name.rfind("_PyEval_", 0) == 0) return lines;
        if (one.place.rfind("_nb_backend", 0) == 0) continue;  // The wheel's bindings, which have no symbols.
        lines.push_back(one.name + " (" + one.place + ")");
        if (one.is_cupools) lines.resize(interpreted);
      }
    }
    return lines;
  }

 private:
  struct function {
    std::string name, place;
    bool is_cupools;
  };
  /// The functions at an address: the inlined ones, and then their host.
  using functions = std::vector<function>;

  /// A mangled name starts with its namespace even if it has a return type, or is a lambda's.
  static bool is_in_cupool(std::string_view mangled) noexcept {
    mangled.remove_prefix(std::min(mangled.find_first_not_of("_ZNK"), mangled.size()));
    if (mangled.rfind("6cupool", 0) != 0) return false;
    mangled.remove_prefix(
        std::min(mangled.find_first_not_of("0123456789", std::strlen("6cupool")), mangled.size()));
    return mangled.rfind("v1_", 0) == 0 || mangled.rfind("python", 0) == 0;
  }

  static function named(const char* symbol, std::string place) {
    constexpr std::size_t longest = 160;
    const std::unique_ptr<char, void (*)(void*)> readable{
        abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), &std::free};
    std::string name = readable ? readable.get() : symbol;
    if (name.size() > longest) name.replace(longest, std::string::npos, "...");
    return {std::move(name), std::move(place), is_in_cupool(symbol)};
  }

  void look_up(const call_stack& stack) CUPOOL_REQUIRES(mutex_) {
    Dl_info binding{};
    dladdr(reinterpret_cast<void*>(process_wide<stack_reader>().interpreter.load()), &binding);
    std::map<const link_map*, std::vector<std::uintptr_t>> by_file;
    for (const std::uintptr_t address : stack.native) {
      if (address == 0 || known_.count(address) != 0) continue;
      Dl_info found{};
      link_map* file = nullptr;
      if (dladdr1(reinterpret_cast<void*>(address - 1), &found, reinterpret_cast<void**>(&file),
                  RTLD_DL_LINKMAP) == 0) {
        known_[address] = {{"??", readable_address(reinterpret_cast<void*>(address)), false}};
        continue;
      }
      const std::string_view path{found.dli_fname};
      function& only = known_[address].emplace_back(
          named(found.dli_sname != nullptr ? found.dli_sname : "??",
                std::string{path.substr(path.rfind('/') + 1)} + "+" + offset_in(*file, address)));
      if (found.dli_fbase == binding.dli_fbase) {
        only.is_cupools = true;  // The wheel has no symbols.
      } else {
        by_file[file].push_back(address);
      }
    }
    for (const auto& [file, addresses] : by_file) refine(*file, addresses);
  }

  /// Of the call, which lies before its return address.
  static std::string offset_in(const link_map& file, std::uintptr_t address) {
    return readable_address(reinterpret_cast<void*>(address - 1 - file.l_addr));
  }

  void refine(const link_map& file, const std::vector<std::uintptr_t>& addresses) CUPOOL_REQUIRES(mutex_) {
    const std::string path =
        *file.l_name != '\0' ? file.l_name : "/proc/" + std::to_string(getpid()) + "/exe";
    std::vector<std::string> command{"addr2line", "--addresses", "--functions", "--inlines", "--exe=" + path};
    for (const std::uintptr_t address : addresses) command.push_back(offset_in(file, address));
    std::istringstream output{output_of(std::move(command))};
    std::string symbol, line;
    std::getline(output, symbol);
    for (const std::uintptr_t address : addresses) {
      functions& known = known_[address];
      functions found;
      while (std::getline(output, symbol) && symbol.rfind("0x", 0) != 0 && std::getline(output, line)) {
        const bool has_line = line.rfind("??", 0) != 0 && line.back() != '?';
        // In a stripped file, it takes the nearest exported function for any other.
        if (has_line || (known[0].name == "??" && dlsym(RTLD_DEFAULT, symbol.c_str()) == nullptr))
          found.push_back(
              named(symbol.c_str(), has_line ? line.substr(0, line.find(" (discr")) : known[0].place));
      }
      if (!found.empty()) known = std::move(found);
    }
  }

  mutex mutex_;
  std::map<std::uintptr_t, functions> known_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
