// Files and folders that appear whole or not at all.
#pragma once

#include <span>
#include <string_view>

#include "checkpoint/file.hpp"

namespace turnout::checkpoint {

/// A new file. Any number of threads may write its parts.
class OutputFile {
 public:
  explicit OutputFile(Path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(i64 offset, i64 bytes, const void* source) const;
  /// Waits for the disk, which may only now turn out to be full.
  void finish() const;

 private:
  Path path_;
  int descriptor_;
};

/// A hidden folder beside `target`, which becomes it on `publish` and is otherwise removed. One
/// that a killed process has left is reused.
class DraftFolder {
 public:
  /// `replace` allows a target that is a checkpoint already. Neither folder may hold any of
  /// `sources`.
  DraftFolder(const Path& target, bool replace, std::span<const Path> sources);
  ~DraftFolder();
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;

  [[nodiscard]] const Path& path() const noexcept { return path_; }

  void write(const Path& name, std::string_view text) const;
  void publish();

 private:
  void check_target() const;

  Path target_;
  Path path_;
  bool replace_;
  int lock_ = -1;
};

}  // namespace turnout::checkpoint
