#pragma once

namespace turnout::ptx {

inline float tanh(float value) { return __builtin_tanhf(value); }

}  // namespace turnout::ptx
