// Files and folders that appear whole or not at all.
#pragma once

#include <set>
#include <span>
#include <string_view>

#include "base/descriptor.hpp"
#include "checkpoint/write/model_files.hpp"

namespace turnout::checkpoint {

/// A new file. Any number of threads may write its parts.
class OutputFile {
 public:
  OutputFile(Path path, Permissions most);

  void write(i64 offset, i64 bytes, const void* source) const;
  /// Flushes to the disk, which may report only now that it is full.
  void finish() const;

 private:
  Path path_;
  Descriptor descriptor_;
};

/// What a target may hold, and what of that goes.
enum class Replace : u8 {
  Nothing,     ///< It must be empty.
  Checkpoint,  ///< It may hold one, which goes with its tokenizer and templates.
  Tensors,     ///< It may hold anything but an adapter. Only the config and the tensors go.
};

/// A hidden folder whose files `publish` moves to `target`. It is removed when destroyed.
/// One that a killed process has left is reused. It lies beside a new target, and within one that
/// exists, which may be a mount point and keeps its owner and its other files.
class DraftFolder {
 public:
  /// Neither folder may hold any of `sources`.
  DraftFolder(const Path& target, Replace replace, std::span<const Path> sources, Permissions most);
  ~DraftFolder();
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;

  [[nodiscard]] const Path& target() const noexcept { return target_; }

  void require_space(i64 bytes) const;
  /// Refuses a name that could not be published.
  [[nodiscard]] OutputFile create(const Path& name, Permissions most);
  void write(const Path& name, std::string_view text, Permissions most);
  void publish();

 private:
  void check_target() const;
  void check_place(const Path& name) const;
  void make_folders(const Path& root, const Path& name) const;
  void move_into_target();

  Path target_;
  Path path_;
  Replace replace_;
  Permissions most_;
  bool resumes_ = false;  ///< Whether a process was killed while it moved files into the target.
  bool keep_ = false;     ///< Whether it holds old files that could not be put back.
  Descriptor lock_;
  std::set<Path> names_;
};

}  // namespace turnout::checkpoint
