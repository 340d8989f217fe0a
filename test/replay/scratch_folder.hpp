#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

namespace cupool::test {

/// A new folder that goes, with its files, at the end of the test.
class scratch_folder {
 public:
  scratch_folder() {
    if (::mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot create " + folder_);
  }
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  [[nodiscard]] std::string path(const std::string& name = "") const { return folder_ + "/" + name; }

  std::string write(const std::string& name, const std::string& text) {
    std::ofstream{path(name), std::ios::binary} << text;
    return path(name);
  }

 private:
  std::string folder_ = std::filesystem::temp_directory_path() / "cupool-test-XXXXXX";
};

inline std::string contents(const std::string& path) {
  std::ifstream file{path, std::ios::binary};
  return {std::istreambuf_iterator<char>{file}, {}};
}

}  // namespace cupool::test
