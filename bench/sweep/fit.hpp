#pragma once

#include <string>
#include <vector>

namespace turnout::sweep {

/// Fits the cost model to the times in earlier sweeps' CSV files, and prints its constants and the
/// cases in which it still picks badly. It needs no GPU.
void fit(const std::vector<std::string>& files);

}  // namespace turnout::sweep
