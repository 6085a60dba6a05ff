#include "checkpoint/folder.hpp"

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace turnout::test {
namespace {

const std::map<DType, std::string> kDTypeNames = {
    {DType::Float32, "F32"}, {DType::Float16, "F16"},        {DType::BFloat16, "BF16"},
    {DType::Float64, "F64"}, {DType::Float8E4M3, "F8_E4M3"}, {DType::Int8, "I8"},
    {DType::Int16, "I16"},   {DType::Int32, "I32"},          {DType::Int64, "I64"},
    {DType::UInt8, "U8"},    {DType::UInt16, "U16"},         {DType::UInt32, "U32"},
    {DType::UInt64, "U64"},  {DType::Bool, "BOOL"}};

}  // namespace

std::string in_quotes(std::string_view text) { return std::string("\"").append(text).append("\""); }

std::string json_object(const Members& members) {
  std::string text = "{";
  for (const auto& [key, value] : members) {
    text.append(text.size() > 1 ? ", " : "").append(in_quotes(key)).append(": ").append(value);
  }
  return text + "}";
}

std::string safetensors(std::string_view header, std::string_view data) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(header.size() >> shift);
  return bytes.append(header).append(data);
}

std::string safetensors(const Tensors& tensors) {
  Members header = {{"__metadata__", R"({"format": "pt"})"}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const std::int64_t start = std::ssize(data);
    data.append(static_cast<const char*>(tensor.data()),
                static_cast<std::size_t>(tensor.element_count()) * size_of(tensor.dtype()));
    header[name] = json_object({{"dtype", in_quotes(kDTypeNames.at(tensor.dtype()))},
                                {"shape", to_string(tensor.shape())},
                                {"data_offsets", to_string(Dims{start, std::ssize(data)})}});
  }
  std::string text = json_object(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return safetensors(text, data);
}

Folder::Folder() {
  std::string name = std::filesystem::temp_directory_path() / "turnout-checkpoint-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string Folder::read(std::string_view name) const {
  std::ostringstream bytes;
  bytes << std::ifstream(path_ / name, std::ios::binary).rdbuf();
  return bytes.str();
}

void Folder::write(std::string_view name, std::string_view bytes) const {
  std::ofstream(path_ / name, std::ios::binary) << bytes;
}

void Folder::remove(std::string_view name) const { std::filesystem::remove(path_ / name); }

}  // namespace turnout::test
