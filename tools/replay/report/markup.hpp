// Builds HTML and SVG. A plain string is always escaped, so text from a trace cannot become markup.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "text.hpp"

namespace cupool::replay {

class markup {
 public:
  markup() = default;
  markup(const std::string& text) : html_(html_text(text)) {}
  markup(const char* text) : html_(html_text(text)) {}

  static markup trusted(std::string html) {
    markup result;
    result.html_ = std::move(html);
    return result;
  }

  markup& operator+=(const markup& more) {
    html_ += more.html_;
    return *this;
  }
  friend markup operator+(markup left, const markup& right) {
    left += right;
    return left;
  }

  [[nodiscard]] const std::string& html() const { return html_; }

 private:
  std::string html_;
};

struct attribute {
  attribute(const char* name, const std::string& text)
      : html(std::string{" "} + name + "=\"" + html_text(text) + '"') {}
  attribute(const char* name, double number) : attribute(name, fixed(number, 1)) {}

  std::string html;
};

inline markup open_tag(const std::string& name, std::initializer_list<attribute> attributes) {
  std::string html = "<" + name;
  for (const attribute& each : attributes) html += each.html;
  return markup::trusted(html + ">");
}

inline markup tag(const std::string& name, std::initializer_list<attribute> attributes,
                  const markup& content) {
  return open_tag(name, attributes) + content + markup::trusted("</" + name + ">");
}

inline markup tag(const std::string& name, const markup& content) { return tag(name, {}, content); }

/// Every drawing is this many units wide, and scales with the page.
inline constexpr double drawing_width = 1080;

inline markup drawing(const char* css_class, const std::string& description, double height,
                      const markup& content) {
  const markup svg = tag("svg",
                         {{"viewBox", "0 0 " + fixed(drawing_width, 0) + " " + fixed(height, 0)},
                          {"role", "img"},
                          {"aria-label", description}},
                         content);
  return tag("div", {{"class", std::string{"scroll "} + css_class}}, svg);
}

}  // namespace cupool::replay
