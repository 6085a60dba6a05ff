"""Whole transformers models whose MoE blocks and quantized linear layers are Turnout's.

    import transformers
    from turnout import hf

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    config = hf.TurnoutConfig("mixed")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The sky is", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))

After `hf.enable()`, transformers loads quantized checkpoints through Turnout by itself.
`hf.from_pretrained` also spreads experts over ranks.

It needs PyTorch and transformers: pip install 'turnout[hf]'.
"""

from turnout.integrations.hf import _pickled  # noqa: F401 (it registers the names in pickles)
from turnout.integrations.hf._from_pretrained import from_pretrained
from turnout.integrations.hf._hooks import enable
from turnout.integrations.hf._quantizer import TurnoutConfig
from turnout.integrations.hf._ranks import wait_for_ranks

__all__ = ["TurnoutConfig", "enable", "from_pretrained", "wait_for_ranks"]

# Pickles and `help` show this path, so it must be the public one.
TurnoutConfig.__module__ = enable.__module__ = __name__
from_pretrained.__module__ = wait_for_ranks.__module__ = __name__
