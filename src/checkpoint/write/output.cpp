#include "checkpoint/write/output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <map>
#include <ranges>
#include <system_error>
#include <utility>
#include <vector>

#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInnerDraft = ".turnout.partial";
// Within a draft.
constexpr const char* kNewFiles = "new";
constexpr const char* kOldFiles = "old";

Path resolved(const Path& path) {
  std::error_code error;
  const Path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) reject(path, "cannot be found: ", error.message());
  return whole.has_filename() ? whole : whole.parent_path();
}

Path draft_for(const Path& target) {
  if (is_present(target)) return target / kInnerDraft;
  return target.parent_path() / concat(".", target.filename().string(), ".partial");
}

bool is_real_folder(const Path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

void remove_quietly(const Path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

/// Not every file system has permissions.
void restrict_quietly(const Path& path, Permissions most) {
  std::error_code ignored;
  fs::permissions(path, Permissions::all & ~most, fs::perm_options::remove, ignored);
}

}  // namespace

OutputFile::OutputFile(Path path, Permissions most)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                       static_cast<mode_t>(most) & DEFFILEMODE)) {
  if (!descriptor_) reject_errno(path_, "created");
}

void OutputFile::write(i64 offset, i64 bytes, const void* source) const {
  for (i64 done = 0; done < bytes;) {
    const i64 count = pwrite(descriptor_.number(), static_cast<const u8*>(source) + done,
                             static_cast<std::size_t>(bytes - done), offset + done);
    if (count < 0 && errno != EINTR) reject_errno(path_, "written");
    done += std::max<i64>(count, 0);
  }
}

void OutputFile::finish() const {
  if (fsync(descriptor_.number()) != 0) reject_errno(path_, "written");
}

DraftFolder::DraftFolder(const Path& target, Replace replace, std::span<const Path> sources,
                         Permissions most)
    : target_(resolved(target)), path_(draft_for(target_)), replace_(replace), most_(most) {
  for (const Path& source : sources) {
    for (const Path& place : {resolved(source), resolved(source.parent_path())}) {
      if (holds(target_, place) || holds(path_, place)) {
        reject(target_, "or its draft holds the source's ", source.filename().string(),
               "; choose another folder");
      }
    }
  }
  if (replace != Replace::Tensors && holds(target_, resolved(".")))
    reject(target_, "holds the working directory; run this from outside it");
  resumes_ = is_present(path_ / kOldFiles);
  check_target();
  if (mkdir(path_.c_str(), S_IRWXU) != 0 && errno != EEXIST) reject_errno(target_, "written");
  lock_ = Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!lock_) reject_errno(path_, "opened");
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    reject(target_, "is being written by another process");
  for (const Path& stale : names_in(path_)) remove_quietly(path_ / stale);
}

DraftFolder::~DraftFolder() {
  if (!keep_) remove_quietly(path_);
}

void DraftFolder::check_target() const {
  if (!is_present(target_)) return;
  if (!is_real_folder(target_)) reject(target_, "exists already, and is not a checkpoint's folder");
  std::set<Path> names = names_in(target_);
  names.erase(kInnerDraft);
  names.erase("lost+found");  // A new file system has one.
  if (names.empty()) return;
  if (replace_ == Replace::Nothing)
    reject(target_, "exists already; --force replaces a checkpoint in it");
  if (replace_ == Replace::Tensors) {
    if (names.contains("adapter_config.json"))
      reject(target_, "holds an adapter, which would be applied to this model; choose another");
    return;
  }
  const bool is_checkpoint =
      names.contains("config.json") &&
      (names.contains(TensorStore::kSingleFile) || names.contains(TensorStore::kIndexFile));
  const auto is_hidden = [](const Path& name) { return name.native().starts_with('.'); };
  if (!is_checkpoint && !resumes_ && !std::ranges::all_of(names, is_hidden))
    reject(target_, "is not a checkpoint, so even --force does not write to it");
}

void DraftFolder::check_place(const Path& name) const {
  if (is_real_folder(target_ / name)) reject(target_ / name, "is a folder, where a file must go");
  for (Path above = name.parent_path(); !above.empty(); above = above.parent_path()) {
    const Path folder = target_ / above;
    if (!is_present(folder)) continue;
    if (!is_real_folder(folder)) reject(folder, "is a file or a link, where a folder must go");
    if (access(folder.c_str(), W_OK) != 0) reject_errno(folder, "written");
  }
}

/// `root`, and those between it and the file `name`.
void DraftFolder::make_folders(const Path& root, const Path& name) const {
  Path folder = root;
  for (const Path& next : name) {
    if (!is_present(folder) && mkdir(folder.c_str(), static_cast<mode_t>(most_)) != 0)
      reject_errno(folder, "created");
    folder /= next;
  }
}

void DraftFolder::require_space(i64 bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(path_, error);
  // Some file systems report no sizes, and root may use what is free but not available.
  if (!error && space.capacity > 0 && std::cmp_less(space.free, bytes)) {
    reject(target_, "cannot be written: it takes ", bytes, " bytes, but the disk has space for ",
           space.free);
  }
}

OutputFile DraftFolder::create(const Path& name, Permissions most) {
  check_place(name);
  make_folders(path_ / kNewFiles, name);
  names_.insert(name);
  return {path_ / kNewFiles / name, most};
}

void DraftFolder::write(const Path& name, std::string_view text, Permissions most) {
  const OutputFile file = create(name, most);
  file.write(0, std::ssize(text), text.data());
  file.finish();
}

void DraftFolder::publish() {
  check_target();
  if (is_present(target_)) return move_into_target();
  if (rename((path_ / kNewFiles).c_str(), target_.c_str()) != 0) reject_errno(target_, "created");
}

/// Removes the old config first and adds the new one last, so a mix of files never has a config.
void DraftFolder::move_into_target() {
  const bool was_empty = names_in(target_) == std::set<Path>{kInnerDraft};
  std::vector<Path> incoming(names_.begin(), names_.end());
  std::ranges::stable_partition(incoming, [](const Path& name) { return name != "config.json"; });
  std::vector<Path> outgoing = checkpoint_files(target_, replace_ != Replace::Tensors);
  for (const Path& name : incoming) {
    check_place(name);
    if (is_present(target_ / name) && std::ranges::count(outgoing, name) == 0)
      outgoing.push_back(name);
  }
  // A new file gets no more permissions than the old files of its kind had.
  std::map<Path, Permissions> denied;
  for (const Path& name : outgoing) {
    std::error_code ignored;
    denied[name.extension()] |= ~fs::status(target_ / name, ignored).permissions();
  }
  for (const Path& name : incoming)
    restrict_quietly(path_ / kNewFiles / name, ~denied[name.extension()] | Permissions::owner_all);

  std::vector<std::pair<Path, Path>> moved;
  const auto move = [&](const Path& from, const Path& to, const Path& name) {
    make_folders(to, name);
    if (rename((from / name).c_str(), (to / name).c_str()) != 0)
      reject_errno(target_ / name, "replaced");
    moved.emplace_back(from / name, to / name);
  };
  try {
    make_folders(path_ / kOldFiles, "config.json");
    for (const Path& name : outgoing) move(target_, path_ / kOldFiles, name);
    for (const Path& name : incoming) move(path_ / kNewFiles, target_, name);
  } catch (...) {
    for (const auto& [from, to] : std::views::reverse(moved)) {
      if (rename(to.c_str(), from.c_str()) != 0) keep_ = true;
    }
    throw;
  }
  for (const Path& name : outgoing) {
    if (name.has_parent_path()) (void)rmdir((target_ / name.parent_path()).c_str());  // If empty.
  }
  if (was_empty) restrict_quietly(target_, most_);
}

}  // namespace turnout::checkpoint
