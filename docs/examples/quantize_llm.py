"""Convert a pretrained language model to FP8 and to INT4, and print its size and perplexity.

Every Linear but the head is converted. Each format is checked against a twin that quantizes and
dequantizes in plain PyTorch; that of INT4 takes oprack's ranges. Needs transformers; runs on the
CPU or a GPU.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from oprack.cutlass_quantize import build_info, quantize_model

Format = Literal["fp8", "int4"]
FORMATS: tuple[Format, ...] = ("fp8", "int4")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 128
WINDOW = 1024


def through_fp8(rows: Tensor) -> Tensor:
    scale = (rows.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (512 * 448))
    return (rows / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def through_int4(weight: Tensor, searches: bool) -> Tensor:
    """Unless it `searches`, each group's range is from its least weight to its greatest."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight)
    stored = quantize_model(layer, "int4", group_size=GROUP_SIZE).state_dict() if searches else {}
    groups = []
    for i, group in enumerate(weight.float().split(GROUP_SIZE, dim=1)):
        low, high = group.aminmax(dim=1, keepdim=True)
        scale = (high - low).clamp(min=1e-6) / 15
        zero = low + 8 * scale
        if searches:
            scale, zero = stored["weight_scale"][i, :, None], stored["weight_zero"][i, :, None]
        q = ((group - zero) / scale).round().clamp(-8, 7)
        groups.append(q * scale.bfloat16() + zero.bfloat16())
    return torch.cat(groups, dim=1).bfloat16().float()


class Twin(nn.Module):
    def __init__(self, layer: nn.Linear, format: Format, searches: bool) -> None:
        super().__init__()
        self.fp8, self.bias = format == "fp8", layer.bias
        weight = layer.weight.detach()
        self.weight = through_fp8(weight) if self.fp8 else through_int4(weight, searches)

    def forward(self, x: Tensor) -> Tensor:
        out = (through_fp8(x) if self.fp8 else x.float()) @ self.weight.T
        return (out if self.bias is None else out + self.bias).to(x.dtype)


def converted(model: Any, format: Format) -> Any:
    return quantize_model(copy.deepcopy(model), format, group_size=GROUP_SIZE)


def linear_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, m in model.named_modules() if type(m) is nn.Linear and m is not head]


def twin(model: Any, format: Format, searches: bool = True) -> Any:
    model = copy.deepcopy(model)
    for name in linear_names(model):
        model.set_submodule(name, Twin(model.get_submodule(name), format, searches))
    return model


def megabytes(model: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


@torch.inference_mode()
def perplexity(model: Any, tokens: Tensor) -> float:
    """Of all tokens but the first, each window read on its own."""
    window = min(WINDOW, getattr(model.config, "max_position_embeddings", WINDOW))
    loss = 0.0
    for given, wanted in zip(tokens[:-1].split(window), tokens[1:].split(window), strict=True):
        logits = model(given[None], use_cache=False).logits[0].float()
        loss += nn.functional.cross_entropy(logits, wanted, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SystemExit(f"error: {path} is not UTF-8 text")
    return text


def main() -> None:
    on_gpu = torch.cuda.is_available() and build_info()["cuda"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's own help topics")
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=10_240, help="how many to score")
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be positive")

    text = read_text(options.text)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load {options.model}: {error}") from None
    # No tokenizer averages 100 characters a token, and the rest of a large file is not needed.
    ids = tokenizer(text[: 100 * (options.tokens + 1)], verbose=False)["input_ids"]
    if len(ids) <= options.tokens:
        raise SystemExit(f"error: the text has {len(ids)} tokens; pass fewer --tokens than that")
    if not (layers := linear_names(model)):
        raise SystemExit(f"error: {options.model} has no nn.Linear layer but its head")
    model, tokens = (
        model.to(options.device),
        torch.tensor(ids[: options.tokens + 1]).to(options.device),
    )

    print(f"{options.model}: {len(layers)} layers, {options.tokens} tokens, on {options.device}")
    before = perplexity(model, tokens)
    print(f"bf16  {megabytes(model):8.1f} MB  perplexity {before:.3f}", flush=True)
    for format in FORMATS:
        expected = perplexity(twin(model, format), tokens)
        small = converted(model, format)
        after = perplexity(small, tokens)
        print(
            f"{format:5} {megabytes(small):8.1f} MB  perplexity {after:.3f} "
            f"({after / before - 1:+.1%}), its twin {expected:.3f} ({after / expected - 1:+.2%})",
            flush=True,
        )
    plain = perplexity(twin(model, "int4", searches=False), tokens)
    print(f"int4 over each group's whole range would give {plain:.3f} ({plain / before - 1:+.1%})")


if __name__ == "__main__":
    main()
