#include "checkpoint/write/output.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {
namespace {

namespace fs = std::filesystem;

Path resolved(const Path& path) {
  std::error_code error;
  const Path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) reject(path, "cannot be found: ", error.message());
  return whole.has_filename() ? whole : whole.parent_path();
}

Path hidden_beside(const Path& path, const char* suffix) {
  return path.parent_path() / std::string(".").append(path.filename().string()).append(suffix);
}

bool holds(const Path& folder, const Path& path) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

void remove_quietly(const Path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

/// Not every file system can swap two folders in one step.
bool exchange(const Path& first, const Path& second) {
  if (renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0)
    return true;
  const Path aside = hidden_beside(second, ".replaced");
  if (rename(second.c_str(), aside.c_str()) != 0) return false;
  if (rename(first.c_str(), second.c_str()) == 0) return rename(aside.c_str(), first.c_str()) == 0;
  const int cause = errno;
  (void)rename(aside.c_str(), second.c_str());
  errno = cause;
  return false;
}

}  // namespace

OutputFile::OutputFile(Path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) reject_errno(path_, "created");
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(i64 offset, i64 bytes, const void* source) const {
  for (i64 done = 0; done < bytes;) {
    const i64 count = pwrite(descriptor_, static_cast<const u8*>(source) + done,
                             static_cast<std::size_t>(bytes - done), offset + done);
    if (count < 0 && errno != EINTR) reject_errno(path_, "written");
    done += std::max<i64>(count, 0);
  }
}

void OutputFile::finish() const {
  if (fsync(descriptor_) != 0) reject_errno(path_, "written");
}

DraftFolder::DraftFolder(const Path& target, bool replace, std::span<const Path> sources)
    : target_(resolved(target)), path_(hidden_beside(target_, ".partial")), replace_(replace) {
  for (const Path& source : sources) {
    for (const Path& place : {resolved(source), resolved(source.parent_path())}) {
      if (holds(target_, place) || holds(path_, place)) {
        reject(target_, "or its draft would replace the source's ", source.filename().string(),
               "; choose another folder");
      }
    }
  }
  if (holds(target_, resolved(".")))
    reject(target_,
           "holds the working directory, which would be replaced; run this from outside it");
  check_target();
  if (mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) reject_errno(target_, "created");
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (lock_ < 0) reject_errno(path_, "opened");
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    reject(target_, "is being written by another process");
  }
  std::error_code ignored;
  for (const fs::directory_entry& stale : fs::directory_iterator(path_, ignored))
    remove_quietly(stale.path());
}

DraftFolder::~DraftFolder() {
  remove_quietly(path_);
  close(lock_);
}

void DraftFolder::check_target() const {
  std::error_code ignored;
  if (!is_present(target_) ||
      (fs::is_directory(target_, ignored) && fs::is_empty(target_, ignored)))
    return;
  if (!replace_) reject(target_, "exists already; --force replaces it");
  const bool has_tensors =
      is_present(target_ / TensorStore::kSingleFile) || TensorStore::is_sharded(target_);
  if (!has_tensors || !is_present(target_ / "config.json")) {
    reject(target_, "is not a checkpoint, so even --force does not replace it");
  }
}

void DraftFolder::write(const Path& name, std::string_view text) const {
  const OutputFile file(path_ / name);
  file.write(0, std::ssize(text), text.data());
  file.finish();
}

void DraftFolder::publish() {
  check_target();
  (void)fsync(lock_);
  // A rename replaces nothing but an empty folder. After an exchange, the draft is the old output.
  if (rename(path_.c_str(), target_.c_str()) != 0 && !(replace_ && exchange(path_, target_)))
    reject_errno(target_, "created");
}

}  // namespace turnout::checkpoint
