#pragma once

namespace turnout {

/// A header embedded in the library, under the path that includes it.
struct SourceFile {
  const char* path;
  const char* text;
};

}  // namespace turnout
