// What the fuzz targets share. A turnout::Error is an answer, and anything else is a finding.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/inspection.hpp"
#include "turnout/turnout.hpp"

namespace turnout::fuzz {

/// Takes the text before the next line of "====", or all that is left.
inline std::string_view take_section(std::string_view& input) {
  constexpr std::string_view kRule = "\n====\n";
  const std::string_view section = input.substr(0, input.find(kRule));
  input.remove_prefix(std::min(input.size(), section.size() + kRule.size()));
  return section;
}

inline std::string safetensors_of(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(header)
      .append(data);
}

class Folder {
 public:
  Folder() { std::filesystem::create_directories(path_); }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  void write(const char* name, std::string_view bytes) const {
    std::ofstream(path_ / name, std::ios::binary) << bytes;
  }

  /// Asks for everything that it may hold.
  void load() const {
    attempt([&] {
      const Checkpoint checkpoint(path_);
      attempt([&] { (void)checkpoint::inspect(checkpoint); });
      attempt([&] { run(checkpoint.moe(0)); });
      attempt([&] { run(checkpoint.moe(0, {.quantize = Format::Fp8})); });
      for (const std::string& name : checkpoint.tensor_names()) {
        attempt([&] { (void)checkpoint.tensor(name); });
        attempt([&] { declare(checkpoint, name); });
        attempt([&] { (void)checkpoint.weight(name.substr(0, name.rfind('.'))).dequantize(); });
      }
    });
  }

 private:
  template <class Work>
  static void attempt(const Work& work) {
    try {
      work();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  static void declare(const Checkpoint& checkpoint, const std::string& module) {
    const auto matches = [&](const std::string& pattern) { return module.starts_with(pattern); };
    const auto importer = detail::CheckpointData::of(checkpoint).finder().importer;
    for (const auto& tensor : importer->declare({module, "Linear", matches}).tensors)
      (void)tensor.shape_for({2, 128, 256});
  }

  static void run(const MoE& layer) {
    const float one = 1;
    const Array out(DType::Float32, {layer.hidden_size()});
    const Array workspace(DType::UInt8, {static_cast<std::int64_t>(layer.workspace_bytes(1))});
    layer(Tensor(&one, DType::Float32, out.shape(), Dims{0}), out,
          {nullptr, workspace.data(), layer.workspace_bytes(1)});
  }

  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("turnout-fuzz-" + std::to_string(getpid()));
};

}  // namespace turnout::fuzz
