#include "backend/cpu/post_op.hpp"

#include <algorithm>
#include <type_traits>

#include "backend/cpu/activations.hpp"
#include "backend/cpu/convert.hpp"
#include "backend/cpu/tasks.hpp"
#include "backend/cpu/vectorized.hpp"

namespace turnout::cpu {
namespace {

template <class Type, bool kFloat32Input>
struct GroupIo {
  using Element = typename Type::Element;
  using Input = std::conditional_t<kFloat32Input, float, Element>;
  static constexpr int kWidth = backend::kConvGroup;
  static constexpr int kBatch = 1;
  using Row = backend::Values<kWidth>;

  static void await_input() {}
  static float load(const AnyFloats& floats, i64 index) { return floats[index]; }
  static Row load(const AnyFloats& floats, i64 first, int room) {
    Row row = {};
    for (int i = 0; i < std::min(room, kWidth); ++i) row.at[i] = floats[first + i];
    return row;
  }
  template <class Stored>
  static Row load(const Stored* place, i64 step, int room) {
    Row row = {};
    for (int i = 0; i < std::min(room, kWidth); ++i) {
      if constexpr (std::is_same_v<Stored, float>) {
        row.at[i] = place[i * step];
      } else {
        row.at[i] = Type::widen(place[i * step]);
      }
    }
    return row;
  }

  static void store(Element* place, i64 step, int room, const Row& row) {
    for (int i = 0; i < std::min(room, kWidth); ++i) place[i * step] = Type::narrow(row.at[i]);
  }
  static float round(float value) { return Type::widen(Type::narrow(value)); }
  static float silu(float value) { return VectorMath::silu(value, 1); }
  static float multiply_add(float a, float b, float c) { return a * b + c; }
};

/// The convolutions gain little from wide vectors, as the compiler copies their rows in pieces.
template <class Io>
struct VectorSwiGluOp {
  static void apply(const backend::PostOpParams& given, int begin, int end, int column) {
    if (given.width - column < Io::kWidth)
      return backend::SwiGluOp<Io>::apply(given, begin, end, column);
    vectorized([&given, begin, end, column] {
      // The compiler makes each row a vector only if it sees here that the strip is whole.
      const backend::PostOpParams params = given;
      if (params.width - column >= Io::kWidth)
        backend::SwiGluOp<Io>::apply(params, begin, end, column);
    });
  }
};

template <template <class> class PostOp>
void run_with(DType dtype, const backend::PostOpParams& params) {
  constexpr i64 kRunTokens = 32;
  const auto apply = with_float_type(dtype, [&]<class Type>(Type) {
    return params.float32_input ? &PostOp<GroupIo<Type, true>>::apply
                                : &PostOp<GroupIo<Type, false>>::apply;
  });
  const i64 strips = ceil_div(i64{params.width}, backend::kConvGroup);
  for_each_row(ceil_div(params.tokens, kRunTokens) * strips, kRunTokens * backend::kConvGroup,
               [&](i64 index) {
                 const i64 begin = index / strips * kRunTokens;
                 apply(params, static_cast<int>(begin),
                       static_cast<int>(std::min<i64>(begin + kRunTokens, params.tokens)),
                       static_cast<int>(index % strips * backend::kConvGroup));
               });
}

}  // namespace

void run_post_op(backend::PostOp post_op, DType dtype, const backend::PostOpParams& params) {
  if (post_op == backend::PostOp::CausalConv) return run_with<backend::CausalConvOp>(dtype, params);
  if (post_op == backend::PostOp::GroupedConv)
    return run_with<backend::GroupedConvOp>(dtype, params);
  run_with<VectorSwiGluOp>(dtype, params);
}

}  // namespace turnout::cpu
