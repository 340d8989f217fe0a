// The bytes of a file or of standard input, unpacked if they are compressed.
#pragma once

#include <archive.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "reader/bad_input.hpp"

namespace cupool::replay {

/// zlib reads the file and libarchive reads zlib's output; each passes on what it does not recognise.
/// libarchive could unpack gzip too, but it ignores the checksum, so a damaged trace would pass for whole.
class byte_source {
 public:
  explicit byte_source(const std::string& path) {
    descriptor_ =
        path == "-" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    file_.reset(::gzdopen(descriptor_, "r"));
    if (!file_) fail("cannot open it", errno);
    struct stat status{};
    if (::fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode)) size_ = status.st_size;

    if (!archive_) throw std::bad_alloc{};
    ::archive_read_support_filter_xz(archive_.get());
    ::archive_read_support_filter_zstd(archive_.get());
    ::archive_read_support_format_empty(archive_.get());
    ::archive_read_support_format_raw(archive_.get());
    archive_entry* entry = nullptr;
    if (succeeded(::archive_read_open(archive_.get(), this, nullptr, read_file, nullptr))) {
      succeeded(::archive_read_next_header(archive_.get(), &entry));
    }
  }
  byte_source(const byte_source&) = delete;
  byte_source& operator=(const byte_source&) = delete;

  /// The next bytes, valid until the next call. Empty at the end.
  std::string_view read() {
    const void* data = nullptr;
    std::size_t size = 0;
    la_int64_t offset = 0;
    if (ended_ || !succeeded(::archive_read_data_block(archive_.get(), &data, &size, &offset))) return {};
    return {static_cast<const char*>(data), size};
  }

  /// From 0 to 1, or negative for a pipe.
  [[nodiscard]] double part_read() const {
    if (size_ <= 0) return -1;
    return static_cast<double>(::gzoffset(file_.get())) / static_cast<double>(size_);
  }

  /// Whether compressed data ended early or was damaged. Known at the end.
  [[nodiscard]] bool damaged() const { return damaged_; }

 private:
  [[noreturn]] static void fail(const std::string& what, int code) {
    throw bad_input(what + ": " + std::generic_category().message(code));
  }

  /// To libarchive, a failure is the end of the file: it then still hands over the bytes that came before.
  static la_ssize_t read_file(archive*, void* source, const void** data) noexcept {
    auto& self = *static_cast<byte_source*>(source);
    *data = self.buffer_.data();
    const int count = ::gzread(self.file_.get(), self.buffer_.data(), buffer_bytes);
    int status = Z_OK;
    ::gzerror(self.file_.get(), &status);
    if (status == Z_ERRNO && self.read_error_ == 0) self.read_error_ = errno;
    if (status != Z_OK) self.damaged_ = true;
    // zlib stops without an error where something else follows gzip's data. Up to 16 KiB of that, which
    // it has read ahead, go unnoticed.
    if (count == 0 && ::gzdirect(self.file_.get()) == 0 &&
        ::read(self.descriptor_, self.buffer_.data(), 1) > 0) {
      self.damaged_ = true;
    }
    return count < 0 ? 0 : count;
  }

  bool succeeded(int status) {
    if (read_error_ != 0) fail("cannot read it", read_error_);
    ended_ = status != ARCHIVE_OK;
    if (ended_ && status != ARCHIVE_EOF) damaged_ = true;
    return !ended_;
  }

  static constexpr unsigned buffer_bytes = 1U << 16U;

  std::vector<char> buffer_ = std::vector<char>(buffer_bytes);
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{nullptr, ::gzclose_r};
  std::unique_ptr<archive, int (*)(archive*)> archive_{::archive_read_new(), ::archive_read_free};
  int descriptor_ = -1;  // `file_` closes it.
  off_t size_ = 0;
  int read_error_ = 0;
  bool ended_ = false;
  bool damaged_ = false;
};

}  // namespace cupool::replay
