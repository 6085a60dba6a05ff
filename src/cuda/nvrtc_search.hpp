#pragma once

#include <string>
#include <vector>

namespace turnout::cuda {

/// Names the folders called `nvidia` in which pip installs NVIDIA's wheels, such as
/// `site-packages/nvidia`. Python calls it on import; it opens nothing.
void set_wheel_folders(std::vector<std::string> folders);

/// Where NVRTC of one major version may be, best first, as arguments for `dlopen`.
[[nodiscard]] std::vector<std::string> nvrtc_candidates(int major);

}  // namespace turnout::cuda
