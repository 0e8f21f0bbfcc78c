"""Quantize a saved Llama with transformers' FbgemmFp8Config. It imports nothing of oprack's.

python fp8_llama_worker.py <model folder> <results file>
"""

import sys

import fbgemm_gpu
import torch
from transformers import AutoModelForCausalLM, FbgemmFp8Config

folder, output = sys.argv[1:]
tokens = torch.randint(1000, (4, 96), generator=torch.Generator().manual_seed(0)).cuda()


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cuda", **options
    )


@torch.no_grad()
def logits_of(model):
    """Of a prompt, and then of one token that is decoded from the cache."""
    prompt = model(tokens[:, :-1])
    decoded = model(tokens[:, -1:], past_key_values=prompt.past_key_values)
    return torch.cat([prompt.logits, decoded.logits], dim=1).float().cpu()


model = load(folder, quantization_config=FbgemmFp8Config())
results = {
    "on oprack": "oprack" in fbgemm_gpu.__version__,
    "weights": {name: values.cpu() for name, values in model.state_dict().items()},
    "fp8": logits_of(model),
    "bf16": logits_of(load(folder)),
}
model.save_pretrained(f"{output}.model")
results["fp8, reloaded"] = logits_of(load(f"{output}.model"))
torch.save(results, output)
