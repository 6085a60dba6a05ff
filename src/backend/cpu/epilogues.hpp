// An epilogue takes the finished sums of one row and one panel. With `kParts` above 1, the weight
// is that many matrices joined along N, and it takes the matching panel of each. It runs within
// `vectorized`.
#pragma once

#include <array>
#include <span>

#include "backend/common/epilogues.hpp"
#include "backend/cpu/activations.hpp"
#include "backend/cpu/convert.hpp"
#include "backend/cpu/staged.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"

namespace turnout::cpu {

template <int kParts>
using PartSums = std::array<PanelFloats, kParts>;

struct Place {
  i64 row;
  i64 panel;
  int expert;
};

/// Adds a panel's columns of one row to `sums`.
inline void add_row(const Rows& rows, i64 row, i64 panel, PanelFloats& sums) {
  PanelFloats values;
  read_panel(rows, row, panel * quant::kPanelRows, values);
  for (int i = 0; i < quant::kPanelRows; ++i) sums[i] += values[i];
}

/// Leaves the results in the first part.
template <backend::Epilogue kEpilogue, std::size_t kParts>
void finish(std::array<PanelFloats, kParts>& parts, const backend::Clamp clamp = {}) {
  for (int i = 0; i < quant::kPanelRows; ++i) {
    float sums[kParts];
    for (std::size_t part = 0; part < kParts; ++part) sums[part] = parts[part][i];
    parts[0][i] = backend::finish<kEpilogue, VectorMath>(sums, clamp);
  }
}

/// Calls `work` with `epilogue` as its template argument.
template <int kNumber = 0, class Work>
void with_constant(backend::Epilogue epilogue, const Work& work) {
  constexpr auto kOwn = static_cast<backend::Epilogue>(kNumber);
  if constexpr (kOwn != backend::Epilogue::Count) {
    if (epilogue == kOwn) return work.template operator()<kOwn>();
    with_constant<kNumber + 1>(epilogue, work);
  }
}

/// out = sums + bias, where `bias` has a row for each expert, or null data.
struct Store {
  static constexpr int kParts = 1;
  Rows out;
  Rows bias = {};

  void operator()(Place place, PartSums<kParts>& parts) const {
    if (bias.data != nullptr) add_row(bias, place.expert, place.panel, parts[0]);
    write_panel(out, place.row, place.panel * quant::kPanelRows, parts[0]);
  }
};

/// One of backend/common/epilogues.hpp, for the weight's rows from `first_row` on.
template <backend::Epilogue kEpilogue>
struct Finish {
  static constexpr int kParts = traits_of(kEpilogue).inputs;
  Rows out;
  i64 first_row;

  void operator()(Place place, PartSums<kParts>& parts) const {
    finish<kEpilogue>(parts);
    if (traits_of(kEpilogue).adds) add_row(out, place.row, place.panel, parts[0]);
    const i64 column = place.panel * quant::kPanelRows - first_row;
    if (column >= 0) return write_panel(out, place.row, column, parts[0]);
    write_floats(out, place.row, 0, std::span<const float>(parts[0]).subspan(-column));
  }
};

struct ActivationArguments {
  Staged out;
  backend::Epilogue activation;
  backend::Clamp clamp;
  Rows bias = {};                  ///< A row for each part of each expert, or null data.
  const float* factors = nullptr;  ///< What multiplies each row's input, if anything does.
};

/// An expert's activation of `kInputs` sums, staged as the input of its next product.
template <int kInputs>
struct Activate : ActivationArguments {
  static constexpr int kParts = kInputs;

  void operator()(Place place, PartSums<kParts>& parts) const {
    static_assert(quant::kPanelRows == quant::kChunkColumns);
    for (int part = 0; part < kParts; ++part) {
      if (factors != nullptr) {
        for (float& sum : parts[part]) sum *= factors[place.row];
      }
      if (bias.data != nullptr)
        add_row(bias, i64{place.expert} * kParts + part, place.panel, parts[part]);
    }
    with_constant(activation, [&]<backend::Epilogue kEpilogue>() {
      if constexpr (traits_of(kEpilogue).inputs == kParts) finish<kEpilogue>(parts, clamp);
    });
    out.store(place.row, place.panel, parts[0].data());
  }
};

}  // namespace turnout::cpu
