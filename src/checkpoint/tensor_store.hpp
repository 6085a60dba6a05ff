#pragma once

#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace turnout::checkpoint {

/// The tensors of a folder, in one file or in shards. A shard is opened when it is first needed.
class TensorStore {
 public:
  static constexpr const char* kSingleFile = "model.safetensors";
  static constexpr const char* kIndexFile = "model.safetensors.index.json";

  explicit TensorStore(Path folder);

  /// Whether the tensors are to be found through an index.
  [[nodiscard]] static bool is_sharded(const Path& folder);

  /// The file that lists the tensors: the index, or the only safetensors file.
  [[nodiscard]] const Path& listing() const noexcept { return listing_; }

  [[nodiscard]] bool contains(std::string_view name) const { return file_of_.contains(name); }
  [[nodiscard]] const StoredTensor& at(std::string_view name) const;

  /// The names that start with `prefix`, and the files that hold them. These open nothing.
  [[nodiscard]] std::vector<std::string> names_under(std::string_view prefix) const;
  [[nodiscard]] std::set<std::string> files_under(std::string_view prefix) const;
  /// Every tensor that starts with `prefix` in those files, even one that the index leaves out.
  [[nodiscard]] std::vector<const StoredTensor*> tensors_under(std::string_view prefix) const;

 private:
  void read_index();
  [[nodiscard]] const SafetensorsFile& open(const std::string& file) const;

  Path folder_;
  Path listing_;
  NameMap<std::string> file_of_;
  mutable std::mutex mutex_;
  mutable NameMap<SafetensorsFile> open_files_;
};

}  // namespace turnout::checkpoint
