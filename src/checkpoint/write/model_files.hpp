// Finds the files in a folder that belong to its model.
#pragma once

#include <filesystem>
#include <set>
#include <vector>

#include "checkpoint/file.hpp"

namespace turnout::checkpoint {

using Permissions = std::filesystem::perms;

[[nodiscard]] std::set<Path> names_in(const Path& folder);

/// The widest permissions for a copy of a file or a folder, inside a folder that has `around`.
[[nodiscard]] Permissions copy_permissions(const Path& path, Permissions around = Permissions::all);

/// Whether `path` is `folder` or lies within it. Neither may contain a link.
[[nodiscard]] bool holds(const Path& folder, const Path& path);

/// Whether links lead from `file` out of its model's folder, and not to the hub cache's blobs.
[[nodiscard]] bool leaves_folder(const Path& folder, const Path& file);

/// What a model needs beside its config and its tensors: tokenizer, templates, code, licence, and
/// parts such as a tower that are stored by themselves. Names are relative to the folder.
struct Companions {
  struct Entry {
    Path name;
    Permissions permissions;
  };
  std::vector<Entry> files;
  std::vector<Path> outside;  ///< Links that leave the folder.
};

/// `output` is skipped if it lies within the folder.
[[nodiscard]] Companions find_companions(const Path& folder, const Path& output);

/// The files that a loader would take as part of the checkpoint in a folder, its config first.
/// Without `companions`, they are only the config and those of the tensors.
[[nodiscard]] std::vector<Path> checkpoint_files(const Path& folder, bool companions);

}  // namespace turnout::checkpoint
