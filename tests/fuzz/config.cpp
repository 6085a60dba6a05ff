// The input is config.json, and after a rule the tensors of layer 0: a line for each, with its
// name, its dtype, the value that fills it and its extents. Their file is always sound, so that
// changes reach the checks of shapes against the config.
#include <map>
#include <sstream>

#include "folder.hpp"

namespace {

std::string file_of(std::string_view listing) {
  constexpr std::size_t kMaxElements = 1 << 16;
  const std::map<std::string, std::size_t> wide = {{"BF16", 2}, {"F16", 2}, {"F32", 4},
                                                   {"I32", 4},  {"U32", 4}, {"I64", 8}};
  std::ostringstream header;
  std::string data;
  std::istringstream lines{std::string(listing)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string name;
    std::string dtype;
    std::uint64_t value = 0;
    if (!(words >> name >> dtype >> value)) continue;
    header << R"("model.layers.0.)" << name << R"(":{"dtype":")" << dtype << R"(","shape":[)";
    std::size_t count = 1;
    const char* comma = "";
    for (std::uint16_t extent = 0; words >> extent && count * extent <= kMaxElements; comma = ",") {
      count *= extent;
      header << comma << extent;
    }
    header << R"(],"data_offsets":[)" << data.size();
    const std::size_t bytes = wide.contains(dtype) ? wide.at(dtype) : 1;
    while (count-- > 0) data.append(reinterpret_cast<const char*>(&value), bytes);
    header << ',' << data.size() << "]},";
  }
  return turnout::fuzz::safetensors_of(
      std::string("{").append(header.str()).append(R"("__metadata__":{}})"), data);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace turnout::fuzz;
  std::string_view input(data, size);
  const Folder folder;
  folder.write("config.json", take_section(input));
  folder.write("model.safetensors", file_of(take_section(input)));
  if (!input.empty()) folder.write("hf_quant_config.json", input);
  folder.load();
  return 0;
}
