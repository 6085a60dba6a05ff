#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <thread>
#include <vector>

namespace turnout::test {
namespace {

using std::int64_t;

int64_t row_count(const Tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) count *= tensor.shape()[axis];
  return count;
}

/// Where a row of a matrix, or of a stack, starts.
int64_t row_offset(const Tensor& tensor, int64_t expert, int64_t row) {
  return (tensor.rank() == 3 ? expert * tensor.strides()[0] : 0) + row * tensor.strides()[-2];
}

double global_scale(const Codes& codes, int64_t expert, int64_t row) {
  if (!codes.global_scale) return 1;
  const Tensor& scale = *codes.global_scale;
  const Dims& strides = scale.strides();
  if (scale.element_count() == 1) return element_at(scale, 0);
  if (scale.rank() == 2) return element_at(scale, expert * strides[0] + row * strides[1]);
  return element_at(scale, (codes.codes.rank() == 3 ? expert : row) * strides[0]);
}

/// Calls `work` for every index below `count`, on every core if the `cost` repays the threads.
void for_each_index(int64_t count, int64_t cost, const std::function<void(int64_t)>& work) {
  const int64_t cores = std::max(1U, std::thread::hardware_concurrency());
  const int64_t shares = std::min(cores, 1 + cost / 500'000);
  const auto do_share = [&](int64_t share) {
    for (int64_t i = count * share / shares; i < count * (share + 1) / shares; ++i) work(i);
  };
  std::vector<std::jthread> threads;
  for (int64_t share = 1; share < shares; ++share) threads.emplace_back(do_share, share);
  do_share(0);
}

/// x [tokens, K] times the transpose of the matrix whose rows come from `row_of`.
Expected multiply(const Values& x, int64_t tokens, int64_t rows,
                  const std::function<Values(int64_t)>& row_of) {
  Expected result{Values(tokens * rows), Values(tokens * rows)};
  const int64_t depth = tokens == 0 ? 0 : std::ssize(x) / tokens;
  Values transposed(x.size());
  for (int64_t i = 0; i < std::ssize(x); ++i) transposed[i % depth * tokens + i / depth] = x[i];
  for_each_index(rows, rows * std::ssize(x), [&](int64_t row) {
    const Expected column = weighted_sum(row_of(row), transposed.data(), tokens);
    for (int64_t token = 0; token < tokens; ++token) {
      result.values[token * rows + row] = column.values[token];
      result.magnitudes[token * rows + row] = column.magnitudes[token];
    }
  });
  return result;
}

Expected multiply(const Values& x, int64_t tokens, const PlainWeight& weight, int64_t expert) {
  return multiply(x, tokens, weight.rows(),
                  [&](int64_t row) { return weight.decode_row(expert, row); });
}

Expected run_expert(const Values& x, int64_t tokens, const PlainWeight& gate_up,
                    const PlainWeight& down, int64_t expert) {
  const int64_t intermediate = down.columns();
  const Values both = multiply(x, tokens, gate_up, expert).values;
  Values activated;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t i = 0; i < intermediate; ++i) {
      const double gate = both[2 * token * intermediate + i];
      const double up = both[(2 * token + 1) * intermediate + i];
      activated.push_back(gate / (1 + std::exp(-gate)) * up);
    }
  }
  return multiply(activated, tokens, down, expert);
}

void route_token(const double* logits, int64_t experts, const MoEOptions& options,
                 ExpectedRouting& result) {
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  const auto score = [&](int64_t rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };

  const bool among_chosen =
      options.routing.kind == Routing::Kind::TopKSoftmax || options.routing.renormalize;
  double total = 0;
  for (int64_t rank = 0; rank < (among_chosen ? options.top_k : experts); ++rank) {
    total += score(rank);
  }
  for (int64_t rank = 0; rank < options.top_k; ++rank) {
    result.ids.push_back(static_cast<double>(order[rank]));
    result.weights.push_back(score(rank) / total);
  }
}

}  // namespace

Expected weighted_sum(std::span<const double> factors, const double* rows, int64_t width) {
  Expected result{Values(width), Values(width)};
  double* __restrict sums = result.values.data();
  double* __restrict magnitudes = result.magnitudes.data();
  for (const double factor : factors) {
    for (int64_t i = 0; i < width; ++i, ++rows) {
      const double term = factor * *rows;
      sums[i] += term;
      magnitudes[i] += std::abs(term);
    }
  }
  return result;
}

int64_t PlainWeight::columns() const {
  return codes.codes.shape()[-1] * (format == Format::Nvfp4 || format == Format::Mxfp4 ? 2 : 1);
}

Values PlainWeight::decode_row(int64_t expert, int64_t row) const {
  const auto element = [&](const Tensor& tensor, int64_t column) {
    const int64_t own = tensor.shape()[-2] == rows() ? row : row / 128 % tensor.shape()[-2];
    return element_at(tensor, row_offset(tensor, expert, own) + column * tensor.strides()[-1]);
  };
  Values values(columns());
  for (int64_t column = 0; column < std::ssize(values); ++column) {
    if (format == Format::Nvfp4 || format == Format::Mxfp4) {
      const auto pair = static_cast<unsigned>(element(codes.codes, column / 2));
      values[column] = decode_e2m1(column % 2 == 0 ? pair % 16 : pair / 16);
    } else {
      values[column] = element(codes.codes, column);
      if (codes.codes.dtype() == DType::UInt8 && format != Format::Affine)
        values[column] = decode_e4m3(static_cast<unsigned>(values[column]));
    }
  }
  if (!codes.scales) return values;

  const int64_t groups = codes.scales->shape()[-1];
  for (int64_t group = 0; group < groups; ++group) {
    double scale = element(*codes.scales, group);
    if (format == Format::Mxfp4 || format == Format::Mxfp8) {
      scale = std::exp2(scale - 127);
    } else if (codes.scales->dtype() == DType::UInt8) {
      scale = decode_e4m3(static_cast<unsigned>(scale));
    }
    scale *= global_scale(codes, expert, row);
    const double zero = codes.zero_points ? element(*codes.zero_points, group) : 0;
    const double bias = codes.biases ? element(*codes.biases, group) : 0;
    const int64_t size = format == Format::Fp8 && groups > 1 ? 128 : std::ssize(values) / groups;
    for (int64_t i = group * size; i < std::min((group + 1) * size, std::ssize(values)); ++i)
      values[i] = (values[i] - zero) * scale + bias;
  }
  if (!codes.column_order) return values;

  const int* order = static_cast<const int*>(codes.column_order->data()) + expert * columns();
  Values placed(values.size());
  for (const double value : values) placed[*order++] = value;
  return placed;
}

Expected reference_linear(const Tensor& x, const PlainWeight& weight,
                          const std::optional<Tensor>& bias) {
  Expected result = multiply(read(x), row_count(x), weight, 0);
  if (!bias) return result;
  const Values offsets = read(*bias);
  for (std::size_t i = 0; i < result.values.size(); ++i) {
    result.values[i] += offsets[i % offsets.size()];
    result.magnitudes[i] += std::abs(offsets[i % offsets.size()]);
  }
  return result;
}

ExpectedRouting reference_route(const Tensor& x, const Tensor& router, const MoEOptions& options) {
  const int64_t tokens = row_count(x);
  const int64_t experts = router.shape()[0];
  const Array on_cpu = copy_to(Device::cpu(), router);
  ExpectedRouting result;
  result.top_k = options.top_k;
  result.logits = multiply(read(x), tokens, experts,
                           [&](int64_t row) { return read(slice(on_cpu, 0, row, row + 1)); });
  for (int64_t token = 0; token < tokens; ++token) {
    route_token(&result.logits.values[token * experts], experts, options, result);
  }
  return result;
}

Expected reference_experts(const Tensor& x, const PlainWeight& gate_up, const PlainWeight& down,
                           const Tensor& ids, const Tensor& weights) {
  const int64_t hidden = down.rows();
  const int64_t top_k = ids.shape()[-1];
  const Values inputs = read(x);
  const Values slot_ids = read(ids);
  const Values slot_weights = read(weights);

  std::map<int64_t, std::vector<int64_t>> slots_of_expert;
  const auto experts = static_cast<double>(down.codes.codes.shape()[0]);
  for (int64_t slot = 0; slot < std::ssize(slot_ids); ++slot) {
    const double id = slot_ids[slot];
    if (id >= 0 && id < experts) slots_of_expert[static_cast<int64_t>(id)].push_back(slot);
  }

  Expected result{Values(inputs.size()), Values(inputs.size())};
  for (const auto& [expert, slots] : slots_of_expert) {
    Values gathered;
    for (const int64_t slot : slots) {
      const auto row = inputs.begin() + slot / top_k * hidden;
      gathered.insert(gathered.end(), row, row + hidden);
    }
    const Expected part = run_expert(gathered, std::ssize(slots), gate_up, down, expert);
    for (int64_t i = 0; i < std::ssize(part.values); ++i) {
      const int64_t slot = slots[i / hidden];
      const int64_t place = slot / top_k * hidden + i % hidden;
      result.values[place] += slot_weights[slot] * part.values[i];
      result.magnitudes[place] += std::abs(slot_weights[slot]) * part.magnitudes[i];
    }
  }
  return result;
}

}  // namespace turnout::test
