// NVRTC's functions, over the host's compiler. An image is a shared library behind its size.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace {

namespace fs = std::filesystem;

constexpr int kCompilationFailed = 6;

struct Program {
  fs::path folder;
  std::string log;
  std::string image;
};

void write(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

std::string read(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

int size_of(const std::string& bytes, std::size_t* size) {
  *size = bytes.size();
  return 0;
}

int copy_of(const std::string& bytes, char* out) {
  bytes.copy(out, bytes.size());
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are NVRTC's names.
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

const char* nvrtcGetErrorString(int /*result*/) { return "the host's compiler failed"; }

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return 0;
}

int nvrtcGetSupportedArchs(int* numbers) {
  *numbers = 90;
  return 0;
}

int nvrtcCreateProgram(Program** program, const char* text, const char* name, int count,
                       const char* const* headers, const char* const* paths) {
  std::string folder = fs::temp_directory_path() / "turnout-emulator-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return kCompilationFailed;
  *program = new Program{folder, {}, {}};
  for (int i = 0; i < count; ++i) write(fs::path(folder) / paths[i], headers[i]);
  write(folder + "/kernel.cpp",
        text + ("\nTURNOUT_EXPORT_KERNEL(" + fs::path(name).stem().string() + ")\n"));
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  fs::remove_all((*program)->folder);
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int /*count*/, const char* const* /*options*/) {
  // A misaligned access, which x86 would let pass, traps as it does on a GPU.
  const std::string command =
      "cd '" + program->folder.string() +
      "' && '" TURNOUT_HOST_COMPILER
      "' -std=c++20 -O1 -w -shared -fPIC -fno-strict-aliasing"
      " -fsanitize=alignment -fsanitize-undefined-trap-on-error -fvisibility-inlines-hidden"
      " -I'" TURNOUT_TESTS "/emulator/device' -I'" TURNOUT_TESTS
      "' -I. -include builtins.hpp"
      " kernel.cpp '" TURNOUT_EMULATOR "' -o kernel.so 2> log";
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  program->log = read(program->folder / "log");
  if (status != 0) return kCompilationFailed;
  const std::string library = read(program->folder / "kernel.so");
  const std::size_t size = library.size();
  program->image = std::string(reinterpret_cast<const char*>(&size), sizeof size) + library;
  return 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* size) {
  return size_of(program->log, size);
}
int nvrtcGetProgramLog(Program* program, char* out) { return copy_of(program->log, out); }
int nvrtcGetCUBINSize(Program* program, std::size_t* size) { return size_of(program->image, size); }
int nvrtcGetCUBIN(Program* program, char* out) { return copy_of(program->image, out); }
int nvrtcGetPTXSize(Program* program, std::size_t* size) { return size_of(program->image, size); }
int nvrtcGetPTX(Program* program, char* out) { return copy_of(program->image, out); }
}
// NOLINTEND(readability-identifier-naming)
