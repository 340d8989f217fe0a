// The native half of `_regions.py`.
#pragma once

#include <set>

#include "framework_pools.hpp"

namespace cupool::python {

/// Needs the GIL.
inline region_tag tag_named(const std::optional<std::string>& name) {
  static auto* const names = new std::set<std::string>;
  return name ? &*names->insert(*name).first : nullptr;
}

inline tag_choice tags_named(const std::vector<std::optional<std::string>>& names) {
  tag_choice tags;
  std::transform(names.begin(), names.end(), std::back_inserter(tags), tag_named);
  return tags;
}

inline void bind_regions(nb::module_& module) {
  using names = std::vector<std::optional<std::string>>;
  module.def(
      "exchange_tag",
      [](const std::optional<std::string>& name) {
        const region_tag earlier = std::exchange(own_tagging.tag, tag_named(name));
        return earlier != nullptr ? std::optional{*earlier} : std::nullopt;
      },
      nb::arg().none());
  module.def("pause_tagging", [](bool paused) { return std::exchange(own_tagging.is_paused, paused); });
  module.def("sleep", [](const names& chosen, bool keep) {
    return without_gil([tags = tags_named(chosen), keep] {
      return the_torch_engine().sleep(tags, keep ? contents::keep : contents::discard);
    });
  });
  module.def("wake", [](const names& chosen, bool keep_backups) {
    without_gil([tags = tags_named(chosen), keep_backups] {
      the_torch_engine().wake(tags, keep_backups ? backups::keep : backups::release);
    });
  });
}

}  // namespace cupool::python
