#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/integers.hpp"
#include "checkpoint/file.hpp"

namespace turnout::checkpoint {

inline constexpr i64 kMaxJsonBytes = 100'000'000;
inline constexpr int kMaxJsonDepth = 64;

/// A whole JSON file, without its byte-order mark.
[[nodiscard]] std::string read_json_text(const Path& file);

/// `Json::parse` keeps only the last value of a repeated key. The text must be valid JSON.
void reject_repeated_keys(std::string_view text, const Path& file);

/// The text without any object's member of this key. It must be valid JSON.
[[nodiscard]] std::string without_members(std::string text, std::string_view key);

/// A JSON string of this text, which is UTF-8.
[[nodiscard]] std::string json_string(std::string_view text);

/// A value in an untrusted JSON file. Asking for a type that it does not have throws an error
/// that names the file and the key.
class Json {
 public:
  /// The words NaN and Infinity, which Python writes, become strings.
  static Json parse(std::string_view text, const Path& file);
  static Json load(const Path& file) { return parse(read_json_text(file), file); }

  /// A member of this object, unless it is absent or null.
  [[nodiscard]] std::optional<Json> find(std::string_view key) const;
  [[nodiscard]] bool has_null(std::string_view key) const;
  [[nodiscard]] Json at(std::string_view key) const;
  [[nodiscard]] std::vector<std::pair<std::string_view, Json>> members() const;
  [[nodiscard]] std::vector<Json> elements(std::size_t most) const;
  /// The elements of a member, or none if it is absent or null.
  [[nodiscard]] std::vector<Json> list(std::string_view key) const;

  [[nodiscard]] i64 integer(i64 lowest, i64 highest) const;
  /// Finite, and above zero.
  [[nodiscard]] float positive() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& string() const;

  [[nodiscard]] i64 integer_or(std::string_view key, i64 lowest, i64 highest, i64 fallback) const;
  [[nodiscard]] float positive_or(std::string_view key, float fallback) const;
  [[nodiscard]] bool boolean_or(std::string_view key, bool fallback) const;
  [[nodiscard]] std::string string_or(std::string_view key, std::string_view fallback) const;

  /// The value as it would be written, shortened for a message.
  [[nodiscard]] std::string excerpt() const;

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... cause) const {
    checkpoint::reject(file(), key_.empty() ? "the top level" : key_, " ", cause...);
  }

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const void* value, std::string key)
      : document_(std::move(document)), value_(value), key_(std::move(key)) {}

  [[nodiscard]] const Path& file() const;
  [[nodiscard]] std::string key_of(std::string_view member) const;

  std::shared_ptr<const Document> document_;
  const void* value_;  ///< Its type stays out of this header, as it is slow to compile.
  std::string key_;
};

}  // namespace turnout::checkpoint
