// A page's descriptor for another process. Exporting it, and closing its last copy, take nearly half the time
// of sharing a page. So a page can keep one, which spares its receivers both.
#pragma once

#include <atomic>
#include <memory>

#include "../backing/page.hpp"
#include "../driver/page_sharing.hpp"
#include "background.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// It keeps the page's memory, and so must not stay in a forked child. Making one needs a context.
class page_descriptor {
 public:
  explicit page_descriptor(const page& memory) : descriptor_{export_page(memory.handle)} { ++open_; }
  page_descriptor(const page_descriptor&) = delete;
  page_descriptor& operator=(const page_descriptor&) = delete;
  ~page_descriptor() { --open_; }

  [[nodiscard]] int get() const noexcept { return descriptor_.get(); }

  static std::shared_ptr<page_descriptor> of(const page& memory) {
    const auto ready = std::static_pointer_cast<page_descriptor>(memory.note());
    return ready ? ready : std::make_shared<page_descriptor>(memory);
  }

  /// Gives the page one to keep, unless the process is short of descriptors.
  static void prepare(page& memory) try {
    constexpr std::size_t parts_of_limit = 8;
    if (!memory.note() && open_ < open_file_limit() / parts_of_limit)
      memory.set_note(std::make_shared<page_descriptor>(memory));
  } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): `of` tries again, and tells.
  }

 private:
  static inline std::atomic<std::size_t> open_{0};

  const unique_fd descriptor_;
  const background::kept_from_children kept_{descriptor_.get()};
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
