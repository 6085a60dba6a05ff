#include "support/checks.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace turnout::test {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

/// With fewer outputs than this, norms are too noisy to judge by.
constexpr std::size_t kEnoughOutputs = 256;

struct Tolerance {
  double relative_l2;
  double of_largest;    ///< Each error, as a share of the largest right value.
  double of_magnitude;  ///< Each error, as a share of the magnitudes of that element's terms.
  bool always_by_magnitude;
};

/// Such as "0-15, 32, 48-63". The pattern of wrong rows or columns points to the tile at fault.
std::string as_runs(const std::set<std::size_t>& indices) {
  constexpr int kMaxRuns = 12;
  std::string text;
  int runs = 0;
  for (const std::size_t index : indices) {
    const bool opens = index == 0 || !indices.contains(index - 1);
    if (opens && ++runs > kMaxRuns) return text + ", ... " + std::to_string(*indices.rbegin());
    if (opens) {
      text += (runs > 1 ? ", " : "") + std::to_string(index);
    } else if (!indices.contains(index + 1)) {
      text += "-" + std::to_string(index);
    }
  }
  return text;
}

AssertionResult report(const Tensor& actual, const Values& values, const Values& right,
                       const std::vector<std::size_t>& wrong) {
  if (wrong.empty()) return AssertionSuccess();
  const auto width = static_cast<std::size_t>(actual.rank() == 0 ? 1 : actual.shape()[-1]);
  std::set<std::size_t> rows;
  std::set<std::size_t> columns;
  std::size_t nans = 0;
  std::size_t zeros = 0;
  for (const std::size_t i : wrong) {
    rows.insert(i / width);
    columns.insert(i % width);
    nans += std::isnan(values[i]) ? 1 : 0;
    zeros += values[i] == 0 ? 1 : 0;
  }
  std::ostringstream text;
  text << wrong.size() << " elements of " << to_string(actual.dtype()) << ' '
       << to_string(actual.shape()) << " are wrong (" << nans << " NaN, " << zeros
       << " zero), in rows " << as_runs(rows) << " and columns " << as_runs(columns) << ':';
  const std::size_t last = wrong.size() - 1;
  for (const std::size_t n :
       std::set{std::size_t{0}, std::min<std::size_t>(1, last), last / 2, last}) {
    const std::size_t i = wrong[n];
    text << " [" << i / width << ", " << i % width << "] is " << values[i] << ", not " << right[i]
         << ';';
  }
  return AssertionFailure() << text.str();
}

AssertionResult matches(const Tensor& actual, const Expected& expected,
                        const Tolerance& tolerance) {
  const Values values = read(actual);
  if (values.size() != expected.values.size()) {
    return AssertionFailure() << values.size() << " values, not " << expected.values.size();
  }
  const bool by_norms = values.size() >= kEnoughOutputs;
  const double underflow =
      actual.dtype() == DType::Float16 ? 0x1p-24 : std::numeric_limits<float>::min();
  double largest = 0;
  for (const double value : expected.values) largest = std::max(largest, std::abs(value));

  std::vector<std::size_t> wrong;
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    double bound = tolerance.of_magnitude * expected.magnitudes[i];
    if (by_norms) {
      const double share = tolerance.of_largest * largest;
      bound = tolerance.always_by_magnitude ? std::min(bound, share) : share;
    }
    const double error = std::abs(values[i] - expected.values[i]) - underflow;
    if (std::isnan(error) || error > bound) wrong.push_back(i);
    if (error > 0) squared_error += error * error;
    squared_norm += expected.values[i] * expected.values[i];
  }
  if (wrong.empty() && by_norms &&
      std::sqrt(squared_error) > tolerance.relative_l2 * std::sqrt(squared_norm)) {
    return AssertionFailure() << "each element is close, but the relative L2 error is "
                              << std::sqrt(squared_error / squared_norm) << ", over "
                              << tolerance.relative_l2;
  }
  return report(actual, values, expected.values, wrong);
}

}  // namespace

AssertionResult matches_linear(const Tensor& actual, const Expected& expected) {
  return matches(actual, expected,
                 actual.dtype() == DType::Float32 ? Tolerance{1e-5, 1e-4, 1e-5, true}
                                                  : Tolerance{0x1p-8, 0x1p-6, 0x1p-6, true});
}

AssertionResult matches_within(const Tensor& actual, const Expected& expected, double relative_l2) {
  return matches(actual, expected, {relative_l2, 2 * relative_l2, 2 * relative_l2, false});
}

AssertionResult matches_fused(const Tensor& actual, const Expected& expected) {
  return matches(actual, expected,
                 actual.dtype() == DType::Float32 ? Tolerance{1e-5, 1e-4, 1e-5, true}
                                                  : Tolerance{5e-3, 0x1p-6, 0x1p-6, true});
}

AssertionResult matches_moe(const Tensor& actual, const Expected& expected) {
  return matches(actual, expected,
                 actual.dtype() == DType::Float32 ? Tolerance{1e-5, 1e-4, 1e-5, false}
                                                  : Tolerance{1e-2, 0x1p-5, 0x1p-6, false});
}

AssertionResult matches_routing(const Tensor& ids, const Tensor& weights,
                                const ExpectedRouting& expected) {
  const Values actual_ids = read(ids);
  const Values actual_weights = read(weights);
  if (actual_ids.size() != expected.ids.size() || actual_weights.size() != expected.ids.size()) {
    return AssertionFailure() << "there should be " << expected.ids.size() << " ids and weights";
  }
  const std::int64_t tokens = std::ssize(expected.ids) / expected.top_k;
  for (std::int64_t slot = 0; slot < std::ssize(expected.ids); ++slot) {
    const std::int64_t token = slot / expected.top_k;
    const std::int64_t experts = std::ssize(expected.logits.values) / tokens;
    const auto place = [&](double id) { return token * experts + static_cast<std::int64_t>(id); };
    const double id = actual_ids[slot];
    const double right_id = expected.ids[slot];
    // What summing in float32 may cost a logit: far less than rounding it to 16 bits would.
    const double slack = 0x1p-18 * (1 + expected.logits.magnitudes[place(right_id)]);

    const auto earlier = actual_ids.begin() + token * expected.top_k;
    const bool valid = id >= 0 && id < static_cast<double>(experts) &&
                       std::count(earlier, actual_ids.begin() + slot, id) == 0;
    if (!valid || std::abs(expected.logits.values[place(id)] -
                           expected.logits.values[place(right_id)]) > slack) {
      return AssertionFailure() << "choice " << slot % expected.top_k << " of token " << token
                                << " is expert " << id << ", not " << right_id;
    }
    const double error = std::abs(actual_weights[slot] - expected.weights[slot]);
    if (std::isnan(error) || error > 2 * slack * expected.weights[slot] + 1e-30) {
      return AssertionFailure() << "weight " << slot % expected.top_k << " of token " << token
                                << " is " << actual_weights[slot] << ", not "
                                << expected.weights[slot];
    }
  }
  return AssertionSuccess();
}

AssertionResult has_values(const Tensor& actual, const Values& expected) {
  const Values values = read(actual);
  if (values.size() != expected.size()) {
    return AssertionFailure() << values.size() << " values, not " << expected.size();
  }
  std::vector<std::size_t> wrong;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != expected[i]) wrong.push_back(i);
  }
  return report(actual, values, expected, wrong);
}

AssertionResult same_bits(const Tensor& first, const Tensor& second) {
  if (first.dtype() != second.dtype() || first.element_count() != second.element_count()) {
    return AssertionFailure() << "the dtypes or the sizes differ";
  }
  const Array left = copy_to(Device::cpu(), first);
  const Array right = copy_to(Device::cpu(), second);
  const auto size = static_cast<std::int64_t>(size_of(first.dtype()));
  const auto* const begin = static_cast<const std::byte*>(left.data());
  const auto* const end = begin + left.element_count() * size;
  const auto* at = std::mismatch(begin, end, static_cast<const std::byte*>(right.data())).first;
  if (at == end) return AssertionSuccess();
  const std::int64_t index = (at - begin) / size;
  return AssertionFailure() << "element " << index << " is " << element_at(left, index) << " and "
                            << element_at(right, index);
}

AssertionResult fails_with(ErrorCode code, std::initializer_list<std::string_view> words,
                           const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.code() != code) {
      return AssertionFailure() << "the code is " << static_cast<int>(error.code()) << " for \""
                                << message << '"';
    }
    for (const std::string_view word : words) {
      if (message.find(word) == std::string_view::npos) {
        return AssertionFailure() << '"' << message << "\" lacks \"" << word << '"';
      }
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "nothing was thrown";
}

}  // namespace turnout::test
