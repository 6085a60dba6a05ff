// Guesses from a checkpoint's weights alone which of a layer's input channels are large.
//
// A few channels of a trained model's residual stream are tens of times as large as the rest, so a
// weight's error in those columns counts for most of the error in its product. Two signs show them.
// Gates have no bias, and learn one through those channels, so the mean of their rows points there.
// And the norm before the feed-forward layer evens them out, while the one before attention does
// not.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/json.hpp"
#include "checkpoint/weight_finder.hpp"

namespace turnout::checkpoint {

/// It reads some gates of the weight's decoder layer, once, and for attention that layer's norms.
class InputSizes {
 public:
  /// A positive size for each column. It is empty unless the weight reads the residual stream
  /// through a norm, and its layer shows a sign.
  [[nodiscard]] std::vector<float> guess(const WeightFinder& finder, const Json& config,
                                         const StoredWeight& weight) const;

 private:
  mutable std::mutex mutex_;
  /// What the gates show, by a layer's prefix and the width of its input.
  mutable std::map<std::pair<std::string, i64>, std::vector<float>> layers_;
};

}  // namespace turnout::checkpoint
