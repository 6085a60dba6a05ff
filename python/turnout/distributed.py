"""A back end for `torch.distributed`, for CPU and GPU tensors. Importing this registers it.

    import torch.distributed as dist
    import turnout.distributed

    dist.init_process_group("turnout")

A rank that dies or makes another call gives the others a `DistBackendError` that names it.
"""

import torch.distributed as _dist

from turnout.integrations.distributed._group import NAME as _NAME
from turnout.integrations.distributed._group import create_group as _create_group

__all__: list[str] = []

_dist.Backend.register_backend(_NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
