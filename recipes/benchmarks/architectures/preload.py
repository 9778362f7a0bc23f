"""What the fork server imports once, so that no model's process has to."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

os.environ["HF_HUB_OFFLINE"] = "1"  # some configurations name a backbone on the hub

for name in "torch._dynamo", "torch.nn.attention.flex_attention", f"{__package__}.run":
    import_module(name)
if find_spec("transformers"):
    import_module("transformers.models.llama.modeling_llama")
import_module(f"{__package__}.building").architectures()
gc.freeze()  # or each process would copy all of this in its first collection
