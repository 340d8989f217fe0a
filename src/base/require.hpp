// For the `validate` functions, which work whether or not assertions are on.
#pragma once

#include <cupool/detail/base/abi.hpp>
#include <stdexcept>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// `rule` says what should be true.
inline void require_rule(bool kept, const char* rule) {
  if (!kept) throw std::logic_error{std::string{"cupool: a rule is broken: "} + rule};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
