#pragma once

namespace turnout::ptx {

inline float exp2(float value) { return __builtin_exp2f(value); }
inline float tanh(float value) { return __builtin_tanhf(value); }

}  // namespace turnout::ptx
