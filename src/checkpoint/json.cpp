#include "checkpoint/json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <unordered_set>

namespace turnout::checkpoint {
namespace {

using Value = nlohmann::json;

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

const Value& value_at(const void* address) { return *static_cast<const Value*>(address); }

/// Text from a file, made short and printable.
std::string printable(std::string text, std::size_t limit) {
  if (text.size() > limit) text = text.substr(0, limit) + "...";
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

/// The length of the string literal that starts `text`, or of all of it if that never ends.
std::size_t literal_length(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// The length of the word for a number that is not finite, if one starts `text`.
std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

/// Quotes Python's words for non-finite numbers, and refuses deep nesting before it costs memory.
std::string to_strict_json(std::string_view text, const Path& file) {
  std::string strict;
  strict.reserve(text.size());
  for (int depth = 0; !text.empty();) {
    const char first = text.front();
    if (first == '[' || first == '{') ++depth;
    if (first == ']' || first == '}') --depth;
    if (depth > kMaxJsonDepth) reject(file, "its JSON is nested deeper than ", kMaxJsonDepth);
    std::size_t length = non_finite_length(text);
    if (length > 0) {
      strict.append("\"").append(text, 0, length).append("\"");
    } else {
      length = first == '"' ? literal_length(text) : 1;
      strict.append(text, 0, length);
    }
    text.remove_prefix(length);
  }
  return strict;
}

Value parse_value(std::string_view text, const Path& file) {
  try {
    return Value::parse(to_strict_json(text, file));
  } catch (const Value::exception& error) {
    const std::string_view message = error.what();
    const std::string_view cause = message.substr(message.find(' ') + 1);  // After its error id.
    reject(file, "its JSON is invalid: ", printable(std::string(cause), 200));
  }
}

}  // namespace

std::string read_json_text(const Path& file) {
  const File source(file);
  if (source.size() > kMaxJsonBytes) {
    reject(file, "has ", source.size(), " bytes, and the limit is ", kMaxJsonBytes);
  }
  std::string text = source.read_text(0, source.size());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.empty()) reject(file, "is empty");
  if (text.find('\0') != std::string::npos) {
    reject(file, "has zero bytes in it: it is damaged, or is UTF-16 and must be saved as UTF-8");
  }
  return text;
}

void reject_repeated_keys(std::string_view text, const Path& file) {
  std::vector<std::unordered_set<std::string>> objects;
  std::string_view last_literal;
  while (!text.empty()) {
    const char first = text.front();
    if (first == '{') objects.emplace_back();
    if (first == '}') objects.pop_back();
    if (first == '"') last_literal = text.substr(0, literal_length(text));
    if (first == ':') {
      const bool escaped = last_literal.find('\\') != std::string_view::npos;
      const std::string key = escaped
                                  ? Value::parse(last_literal).get<std::string>()
                                  : std::string(last_literal.substr(1, last_literal.size() - 2));
      if (!objects.back().insert(key).second) {
        reject(file, "its JSON has the key '", printable(key, 200), "' twice");
      }
    }
    text.remove_prefix(first == '"' ? last_literal.size() : 1);
  }
}

std::string without_members(std::string text, std::string_view key) {
  constexpr const char* kSpaces = " \t\r\n";
  const auto after = [&](std::size_t at) {
    return at + (text[at] == '"' ? literal_length(std::string_view(text).substr(at)) : 1);
  };
  const std::string literal = json_string(key);
  for (std::size_t at = 0; at < text.size();) {
    std::size_t end = after(at);
    if (text.compare(at, end - at, literal) != 0 ||
        text[text.find_first_not_of(kSpaces, end)] != ':') {
      at = end;
      continue;
    }
    for (int depth = 0; depth > 0 || (text[end] != ',' && text[end] != '}'); end = after(end)) {
      if (text[end] == '[' || text[end] == '{') ++depth;
      if (text[end] == ']' || text[end] == '}') --depth;
    }
    // The comma before it goes too, or for a first member the one after it.
    at = text.find_last_not_of(kSpaces, at - 1);
    if (text[at] == '{') {
      ++at;
      if (text[end] == ',') ++end;
    }
    text.erase(at, end - at);
  }
  return text;
}

std::string json_string(std::string_view text) { return Value(text).dump(); }

struct Json::Document {
  Path file;
  Value root;
};

Json Json::parse(std::string_view text, const Path& file) {
  auto document = std::make_shared<const Document>(Document{file, parse_value(text, file)});
  return {document, &document->root, ""};
}

std::optional<Json> Json::find(std::string_view key) const {
  const Value& value = value_at(value_);
  if (!value.is_object()) reject("must be an object, not ", excerpt());
  const auto member = value.find(std::string(key));
  if (member == value.end() || member->is_null()) return std::nullopt;
  return Json(document_, &*member, key_of(key));
}

bool Json::has_null(std::string_view key) const {
  return !find(key) && value_at(value_).contains(std::string(key));
}

Json Json::at(std::string_view key) const {
  std::optional<Json> member = find(key);
  if (!member) checkpoint::reject(file(), key_of(key), " is missing");
  return *std::move(member);
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
  const Value& value = value_at(value_);
  if (!value.is_object()) reject("must be an object, not ", excerpt());
  std::vector<std::pair<std::string_view, Json>> members;
  for (const auto& [key, member] : value.get_ref<const Value::object_t&>()) {
    members.emplace_back(key, Json(document_, &member, key_of(key)));
  }
  return members;
}

std::vector<Json> Json::elements(std::size_t most) const {
  const Value& value = value_at(value_);
  if (!value.is_array()) reject("must be a list, not ", excerpt());
  if (value.size() > most) reject("has ", value.size(), " elements, and the limit is ", most);
  std::vector<Json> elements;
  for (const Value& element : value) {
    elements.push_back({document_, &element, key_ + "[" + std::to_string(elements.size()) + "]"});
  }
  return elements;
}

std::vector<Json> Json::list(std::string_view key) const {
  const std::optional<Json> member = find(key);
  return member ? member->elements(kMaxJsonBytes) : std::vector<Json>();
}

i64 Json::integer(i64 lowest, i64 highest) const {
  const Value& value = value_at(value_);
  const bool wraps =
      value.is_number_unsigned() && value.get<u64>() > u64{std::numeric_limits<i64>::max()};
  // Some tools write every number as a float.
  const bool whole = value.is_number_float() && std::abs(value.get<double>()) < 0x1p53 &&
                     std::trunc(value.get<double>()) == value.get<double>();
  if (!(value.is_number_integer() || whole) || wraps || value.get<i64>() < lowest ||
      value.get<i64>() > highest) {
    reject("must be an integer from ", lowest, " to ", highest, ", not ", excerpt());
  }
  return value.get<i64>();
}

float Json::positive() const {
  const Value& value = value_at(value_);
  if (!value.is_number() || value.get<double>() < std::numeric_limits<float>::min() ||
      value.get<double>() > std::numeric_limits<float>::max()) {
    reject("must be a positive number, not ", excerpt());
  }
  return value.get<float>();
}

bool Json::boolean() const {
  if (!value_at(value_).is_boolean()) reject("must be true or false, not ", excerpt());
  return value_at(value_).get<bool>();
}

const std::string& Json::string() const {
  if (!value_at(value_).is_string()) reject("must be a string, not ", excerpt());
  return value_at(value_).get_ref<const std::string&>();
}

i64 Json::integer_or(std::string_view key, i64 lowest, i64 highest, i64 fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->integer(lowest, highest) : fallback;
}

float Json::positive_or(std::string_view key, float fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->positive() : fallback;
}

bool Json::boolean_or(std::string_view key, bool fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->boolean() : fallback;
}

std::string Json::string_or(std::string_view key, std::string_view fallback) const {
  const std::optional<Json> member = find(key);
  return member ? member->string() : std::string(fallback);
}

std::string Json::excerpt() const { return printable(value_at(value_).dump(), 80); }

const Path& Json::file() const { return document_->file; }

std::string Json::key_of(std::string_view member) const {
  // Shortened, because a key is copied once for each of its members.
  return printable((key_.empty() ? "" : key_ + ".").append(member), 200);
}

}  // namespace turnout::checkpoint
