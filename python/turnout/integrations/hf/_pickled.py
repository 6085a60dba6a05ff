"""The private classes and hooks that the pickle of a whole model names.

A pickle finds each by module and name. They all give this module as theirs, so the files that
define them can move. This file must not, and no name may leave it.
"""

import sys
from typing import Any

from turnout.integrations.hf._attention import AttentionLinear, _project, _Slot
from turnout.integrations.hf._blocks import MoEWithoutScores, refuse_router_logits
from turnout.integrations.hf._embeddings import DescribedEmbedding, ScaledEmbedding, TiedHead
from turnout.integrations.hf._grouped import GroupedLinear
from turnout.integrations.hf._packed_experts import NormedExperts, PackedExperts
from turnout.integrations.hf._quantizer import TurnoutConfig, TurnoutQuantizer
from turnout.integrations.hf._weight_uses import DescribedLinear

_NAMED: tuple[Any, ...] = (
    *(AttentionLinear, _project, _Slot),
    *(MoEWithoutScores, PackedExperts, refuse_router_logits),
    *(GroupedLinear, NormedExperts, ScaledEmbedding, TiedHead),
    *(DescribedEmbedding, DescribedLinear),
    *(TurnoutConfig, TurnoutQuantizer),
)
for _named in _NAMED:
    _named.__module__ = __name__

# Pickles of release 0.1.0 look for them in these modules. Importing one imports `turnout.hf` first.
for _old in ("_attention", "_blocks", "_quantizer"):
    sys.modules[f"turnout.hf.{_old}"] = sys.modules[__name__]
