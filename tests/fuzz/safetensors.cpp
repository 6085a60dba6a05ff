// The input is a whole file; or a header, and after a rule its data, and after another an index.
#include "folder.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace turnout::fuzz;
  std::string_view input(data, size);
  const std::string_view header = take_section(input);
  const bool whole = header.size() == size;
  const std::string_view values = take_section(input);
  const Folder folder;
  folder.write("config.json", R"({"quantization_config": {"quant_method": "modelopt"}})");
  folder.write(input.empty() ? "model.safetensors" : "a",
               whole ? std::string(header) : safetensors_of(header, values));
  if (!input.empty()) folder.write("model.safetensors.index.json", input);
  folder.load();
  return 0;
}
