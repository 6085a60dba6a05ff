#include "checkpoint/model_folder.hpp"

#include <system_error>

#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {

Path model_folder(const Path& folder) {
  std::error_code error;
  const auto status = std::filesystem::status(folder, error);
  if (error) reject(folder, "cannot be opened as a checkpoint: ", error.message());
  if (!is_directory(status)) reject(folder, "is a file; give the folder that holds config.json");
  const auto has = [&](const char* name) { return is_present(folder / name); };
  if (!has(kConfigFile) || !(has(TensorStore::kSingleFile) || has(TensorStore::kIndexFile)))
    refuse_adapter(folder);
  if (!has(kConfigFile) && has("snapshots")) {
    std::string choices;
    for (const std::string& name : entries_of(folder / "snapshots"))
      choices.append(choices.empty() ? ": " : ", ").append("snapshots/").append(name);
    reject(folder, "is an entry of the hub's cache; give the model's name, or one of its snapshots",
           choices);
  }
  Path absolute = std::filesystem::absolute(folder, error);
  return error ? folder : absolute;
}

void refuse_adapter(const Path& folder) {
  const Path file = folder / "adapter_config.json";
  if (!is_present(file)) return;
  reject(file,
         "is of an adapter, such as LoRA, which only turnout.hf applies; save the model with the "
         "adapter merged (PEFT's merge_and_unload), or give a folder with the base model alone");
}

std::set<std::string> entries_of(const Path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    names.insert(entry->path().filename());
  return names;
}

void reject_change(const Path& path) {
  reject(path, "has changed since the checkpoint was opened; open it again");
}

}  // namespace turnout::checkpoint
