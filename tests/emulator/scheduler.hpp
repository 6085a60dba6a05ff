#pragma once

namespace turnout::emulator {

struct Launch {
  void (*kernel)(const void* params);
  const void* params;
  unsigned blocks;
  unsigned threads;
  unsigned cluster;
};

/// Runs the clusters one after another. Returns why the launch failed, or null.
const char* run(const Launch& launch);

}  // namespace turnout::emulator
