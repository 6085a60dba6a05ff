# Run as a script. Writes OUTPUT, which defines kernels::sources(): every .cuh file under ROOT, and
# every .hpp file there that calls itself freestanding.
file(GLOB_RECURSE paths RELATIVE ${ROOT} ${ROOT}/*.cuh ${ROOT}/*.hpp)
set(entries "")
foreach(path IN LISTS paths)
  file(READ ${ROOT}/${path} text)
  if(path MATCHES "\\.cuh$" OR text MATCHES "Freestanding")
    string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
  endif()
endforeach()
file(WRITE ${OUTPUT} "#include \"kernels/sources.hpp\"

std::span<const turnout::SourceFile> turnout::kernels::sources() {
  static constexpr SourceFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
