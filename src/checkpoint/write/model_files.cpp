#include "checkpoint/write/model_files.hpp"

#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <system_error>

#include "checkpoint/json.hpp"
#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplates = "additional_chat_templates";

/// A model's tensors, and what describes their storage.
constexpr std::array kWeightFiles = {TensorStore::kSingleFile, TensorStore::kIndexFile,
                                     "model-[0-9]*[0-9]-of-[0-9]*[0-9].safetensors",
                                     "hf_quant_config.json"};

/// Loaders read these automatically, so an old one must not stay beside a new model.
constexpr std::array kLoadedFiles = {"added_tokens.json",
                                     "audio_tokenizer_config.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "generation_config.json",
                                     "merges.txt",
                                     "preprocessor_config.json",
                                     "processor_config.json",
                                     "special_tokens_map.json",
                                     "spiece.model",
                                     "tekken.json",
                                     "tiktoken.model",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "video_preprocessor_config.json",
                                     "vocab.json",
                                     "vocab.txt"};

/// The other files of a model, and the folders that belong to it with all that is in them.
constexpr std::array kPartFiles = {"*tokenizer*",
                                   "*vocab*",
                                   "merges.*",
                                   "*processor*",
                                   "*chat_template*",
                                   "*_config.json",
                                   "configuration.json",
                                   "modules.json",
                                   "normalizer.json",
                                   "*.jinja",
                                   "*.model",
                                   "*.tiktoken",
                                   "*.spm",
                                   "*.codes",
                                   "*.py",
                                   "*licen[cs]e*",
                                   "notice*",
                                   "copying*",
                                   "use_policy*",
                                   "*.safetensors",
                                   "*projector*",
                                   "spk_dict.*"};
constexpr std::array kPartFolders = {kTemplates,       "*tokenizer*", "*processor*", "*projector*",
                                     "*tower*",        "*encoder*",   "*vision*",    "*visual*",
                                     "*audio*",        "*speech*",    "[0-9]_*",     "licen[cs]es",
                                     "custom_generate"};

/// Hidden files, other copies of the tensors, and the state of a training run.
constexpr std::array kNoParts = {".*",
                                 "__pycache__",
                                 "consolidated*",
                                 "pytorch_model*.safetensors",
                                 "model.*.safetensors",
                                 "adapter_model*",
                                 "optimizer*",
                                 "*quant*_config.json",
                                 "*.gguf"};

bool matches(const Path& name, std::span<const char* const> patterns, int flags = 0) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), flags) == 0; });
}

/// A damaged index lists nothing.
std::set<Path> listed_shards(const Path& folder) {
  std::set<Path> shards;
  try {
    const Json index = Json::load(folder / TensorStore::kIndexFile);
    for (const auto& entry : index.at("weight_map").members()) shards.insert(entry.second.string());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Checkpoint) throw;
  }
  return shards;
}

class CompanionSearch {
 public:
  CompanionSearch(const Path& folder, const Path& output)
      : folder_(folder), output_(output), shards_(listed_shards(folder)) {}

  Companions run() && {
    pending_.push_back({"", copy_permissions(folder_)});
    while (!pending_.empty()) {
      const Companions::Entry parent = std::move(pending_.back());
      pending_.pop_back();
      for (const Path& own : names_in(folder_ / parent.name)) visit(parent, own);
    }
    std::ranges::sort(found_.files, {}, &Companions::Entry::name);
    return std::move(found_);
  }

 private:
  [[nodiscard]] static bool is_part(const Path& own, const Path& path, bool is_folder) {
    if (is_folder)
      return matches(own, kPartFolders, FNM_CASEFOLD) || is_present(path / "__init__.py");
    return !matches(own, kWeightFiles) &&
           (matches(own, kLoadedFiles) || matches(own, kPartFiles, FNM_CASEFOLD));
  }

  void visit(const Companions::Entry& parent, const Path& own) {
    const Path name = parent.name / own;
    const Path path = folder_ / name;
    std::error_code ignored;
    const bool is_folder = fs::is_directory(path, ignored);
    if (matches(own, kNoParts) || shards_.contains(name) ||
        fs::equivalent(path, output_, ignored) ||
        (parent.name.empty() && !is_part(own, path, is_folder)))
      return;
    if (leaves_folder(folder_, path)) {
      found_.outside.push_back(name);
    } else if (!is_folder) {
      (void)File(path);  // Refuses a broken link or a Git LFS pointer before any work is done.
      found_.files.push_back({name, copy_permissions(path, parent.permissions)});
    } else if (!leads_back(path)) {
      pending_.push_back({name, copy_permissions(path, parent.permissions)});
    }
  }

  /// Whether it links to one of its own parent folders.
  [[nodiscard]] static bool leads_back(const Path& path) {
    std::error_code ignored;
    for (Path above = path; above.has_relative_path();) {
      above = above.parent_path();
      if (fs::equivalent(above, path, ignored)) return true;
    }
    return false;
  }

  const Path& folder_;
  const Path& output_;
  std::set<Path> shards_;
  std::vector<Companions::Entry> pending_;
  Companions found_;
};

}  // namespace

std::set<Path> names_in(const Path& folder) {
  std::set<Path> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    names.insert(entry->path().filename());
  if (error) reject(folder, "cannot be listed: ", error.message());
  return names;
}

Permissions copy_permissions(const Path& path, Permissions around) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) reject_errno(path, "examined");
  mode_t mode = status.st_mode & ACCESSPERMS;
  // The copy will belong to another group, which counts among the others here.
  if (status.st_gid != getegid()) mode &= S_IRWXO | (mode & S_IRWXO) << 3;
  if ((around & Permissions::group_exec) == Permissions::none) mode &= S_IRWXO;
  if ((around & Permissions::others_exec) == Permissions::none) mode &= S_IRWXG;
  return static_cast<Permissions>(mode) | Permissions::owner_all;
}

bool holds(const Path& folder, const Path& path) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

bool leaves_folder(const Path& folder, const Path& file) {
  std::error_code ignored;
  const Path home = fs::canonical(folder, ignored);
  const Path place = fs::canonical(file, ignored);
  if (place.empty()) return false;  // A broken link, which opening it reports.
  // git-annex keeps a repository's large files there. The rest of .git may hold passwords.
  if (holds(home, place))
    return holds(home / ".git", place) && !holds(home / ".git/annex/objects", place);
  for (Path above = home; above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() != "snapshots") continue;
    // A repository's blob may in turn be a link to one that the whole cache shares.
    const Path repository = above.parent_path();
    if (holds(repository / "blobs", place) || holds(repository.parent_path() / "blobs", place))
      return false;
  }
  return true;
}

Companions find_companions(const Path& folder, const Path& output) {
  return CompanionSearch(folder, output).run();
}

std::vector<Path> checkpoint_files(const Path& folder, bool companions) {
  const std::set<Path> shards = listed_shards(folder);
  std::vector<Path> names = {"config.json"};
  for (const Path& name : names_in(folder)) {
    if (matches(name, kWeightFiles) || (companions && matches(name, kLoadedFiles)) ||
        (shards.contains(name) && name.extension() == ".safetensors"))
      names.push_back(name);
  }
  std::error_code ignored;
  if (companions && fs::is_directory(fs::symlink_status(folder / kTemplates, ignored))) {
    for (const Path& name : names_in(folder / kTemplates)) {
      if (name.extension() == ".jinja") names.push_back(kTemplates / name);
    }
  }
  std::erase_if(names, [&](const Path& name) {
    return !is_present(folder / name) || fs::is_directory(folder / name, ignored);
  });
  return names;
}

}  // namespace turnout::checkpoint
