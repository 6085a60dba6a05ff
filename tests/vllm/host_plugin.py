"""vLLM asks for its platform before host_platform can be imported."""

import os
from importlib.util import find_spec


def platform():
    if find_spec("vllm.v1.worker.cpu_model_runner"):  # The other runner needs Triton there.
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    return "host_platform.HostPlatform"
