#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "turnout/array.hpp"

namespace turnout::test {

using Tensors = std::map<std::string, Array>;
/// The members of a JSON object, with each value as JSON text.
using Members = std::map<std::string, std::string>;

std::string in_quotes(std::string_view text);
std::string json_object(const Members& members);

/// The bytes of a safetensors file.
std::string safetensors(std::string_view header, std::string_view data);
std::string safetensors(const Tensors& tensors);

/// A new, empty folder, which is removed with this object.
class Folder {
 public:
  Folder();
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::string read(std::string_view name) const;
  void write(std::string_view name, std::string_view bytes) const;
  void remove(std::string_view name) const;

 private:
  std::filesystem::path path_;
};

}  // namespace turnout::test
