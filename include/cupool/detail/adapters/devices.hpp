// The ways in which a call can name several devices.
#pragma once

#include <cupool/properties.hpp>
#include <iterator>
#include <type_traits>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

template <class T, class = void>
inline constexpr bool is_device_ref = false;
template <class T>
inline constexpr bool is_device_ref<T, std::void_t<if_device_ref<T>>> = true;

template <class T, class = void>
inline constexpr bool is_range = false;
template <class T>
inline constexpr bool is_range<T, std::void_t<decltype(std::begin(std::declval<const T&>()))>> = true;

template <class T>
using if_devices_but_no_number = std::enable_if_t<is_device_ref<T> || is_range<T>, int>;
template <class T>
using if_devices = std::enable_if_t<is_device_ref<T> || is_range<T> || std::is_convertible_v<T, int>, int>;

template <class Devices>
std::vector<int> numbers_of(const Devices& devices) {
  if constexpr (is_device_ref<Devices>) {
    return {devices.get()};
  } else if constexpr (is_range<Devices>) {
    std::vector<int> all;
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): not every range has a size.
    for (const auto& device : devices) all.push_back(numbers_of(device).front());
    return all;
  } else {
    return {static_cast<int>(devices)};
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
