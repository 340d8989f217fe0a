// A number that a live block carries for the layers above the engine, which give it its meaning.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

enum class block_tag : std::uint32_t { none };

// The scopes define these two. Neither blocks, so both can be called under any of a pool's locks.

CUPOOL_SLOW_PATH void note_tagged_free(block_tag tag, std::size_t bytes) noexcept;

/// One line of text, which lasts while a live block has the tag. Empty for none.
std::string_view label_of(block_tag tag) noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE
