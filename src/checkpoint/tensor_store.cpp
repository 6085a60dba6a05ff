#include "checkpoint/tensor_store.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/json.hpp"

namespace turnout::checkpoint {
namespace {

/// Judges the name alone: the hub's cache is made of links that lead out of the folder.
bool stays_inside(const std::string& file) {
  const Path path(file);
  return !file.empty() && file.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::none_of(path, [](const Path& part) { return part == ".."; });
}

template <class Value, class Visit>
void for_each_under(const NameMap<Value>& map, std::string_view prefix, const Visit& visit) {
  for (auto entry = map.lower_bound(prefix); entry != map.end(); ++entry) {
    if (!entry->first.starts_with(prefix)) return;
    visit(entry->first, entry->second);
  }
}

}  // namespace

TensorStore::TensorStore(Path folder) : folder_(std::move(folder)) {
  if (is_sharded(folder_)) {
    listing_ = folder_ / kIndexFile;
    read_index();
  } else if (is_present(folder_ / kSingleFile)) {
    listing_ = folder_ / kSingleFile;
    for (const auto& entry : open(kSingleFile).tensors()) file_of_[entry.first] = kSingleFile;
  } else {
    reject(folder_, "has neither ", kSingleFile, " nor ", kIndexFile,
           "; only safetensors checkpoints can be read");
  }
}

bool TensorStore::is_sharded(const Path& folder) {
  // Where both exist, transformers takes the single file too.
  return is_present(folder / kIndexFile) && !is_present(folder / kSingleFile);
}

void TensorStore::read_index() {
  std::set<std::string> checked;
  const Json index = Json::load(listing_);
  for (const auto& [name, value] : index.at("weight_map").members()) {
    const std::string& file = value.string();
    if (checked.insert(file).second && !stays_inside(file)) {
      value.reject("must name a file inside the folder, not ", value.excerpt());
    }
    file_of_.emplace_hint(file_of_.end(), name, file);
  }
}

const SafetensorsFile& TensorStore::open(const std::string& file) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = open_files_.find(file); found != open_files_.end()) return found->second;
  return open_files_.try_emplace(file, folder_ / file).first->second;
}

const StoredTensor& TensorStore::at(std::string_view name) const {
  const auto listed = file_of_.find(name);
  if (listed == file_of_.end()) reject(listing_, "has no tensor '", name, "'");
  try {
    const SafetensorsFile& file = open(listed->second);
    const auto found = file.tensors().find(name);
    if (found == file.tensors().end()) reject(file.path(), "lacks a tensor");
    return found->second;
  } catch (const Error& error) {
    fail(error.code(), error.what(), " (the index puts '", name, "' there)");
  }
}

std::vector<std::string> TensorStore::names_under(std::string_view prefix) const {
  std::vector<std::string> names;
  for_each_under(file_of_, prefix, [&](const auto& name, const auto&) { names.push_back(name); });
  return names;
}

std::set<std::string> TensorStore::files_under(std::string_view prefix) const {
  std::set<std::string> files;
  for_each_under(file_of_, prefix, [&](const auto&, const auto& file) { files.insert(file); });
  return files;
}

std::vector<const StoredTensor*> TensorStore::tensors_under(std::string_view prefix) const {
  std::set<const SafetensorsFile*> files;
  std::vector<const StoredTensor*> tensors;
  for (const std::string& name : names_under(prefix)) {
    const SafetensorsFile* file = at(name).file;
    if (!files.insert(file).second) continue;
    for_each_under(file->tensors(), prefix,
                   [&](const auto&, const StoredTensor& tensor) { tensors.push_back(&tensor); });
  }
  return tensors;
}

}  // namespace turnout::checkpoint
