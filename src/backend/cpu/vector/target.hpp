// Builds part of a file for a wider instruction set than the rest of the library.
//
// A compiler flag would also widen the inline functions of every header, and the linker might keep
// that copy for a processor that cannot run it. So all that the vector code shares with other files
// is included here, before the wide part begins, and all that is defined inside that part depends
// on a type that is local to its file.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
// GCC 12 warns of the undefined vectors that its own intrinsics pass along.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "backend/cpu/kernel.hpp"
#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "base/unroll.hpp"
#include "quant/formats.hpp"

#define TURNOUT_PRAGMA(text) _Pragma(#text)
#define TURNOUT_INLINE __attribute__((always_inline))
#define TURNOUT_KEEP_ROLLED TURNOUT_PRAGMA(GCC unroll 1)

#ifdef __clang__
#define TURNOUT_BEGIN_TARGET(features) \
  TURNOUT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TURNOUT_END_TARGET() TURNOUT_PRAGMA(clang attribute pop)
#else
#define TURNOUT_BEGIN_TARGET(features) \
  TURNOUT_PRAGMA(GCC push_options) TURNOUT_PRAGMA(GCC target(features))
#define TURNOUT_END_TARGET() TURNOUT_PRAGMA(GCC pop_options)
#endif
