"""An experts layer on SGLang's Triton kernel. `pip install --no-deps sglang` is enough for it.

Only the file with the kernels is loaded. Its compiled helpers are left out: the ids are sorted
ahead, at no cost to it, and oprack's quantizer, SiLU and sum stand in for its own.
"""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from oprack.cutlass_quantize import quantize_fp8_group
from oprack.moe_gather import combine, silu_mul

_TILE = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"


def folder() -> Path | None:
    package = importlib.util.find_spec("sglang")
    if package is None or package.origin is None:
        return None
    return Path(package.origin).parent / "srt/layers/moe/moe_runner/triton_utils"


@functools.cache
def kernels() -> Any:
    rest = mock.MagicMock()
    for question in ("is_hip", "is_cpu", "get_bool_env_var", "is_batch_invariant_mode_enabled"):
        setattr(rest, question, lambda *_: False)
    rest.get_moe_padding_size = lambda _: 0
    rest.sglang_per_token_group_quant_fp8 = quantize_fp8_group
    names = ["batch_invariant_ops", "utils", "layers.moe.utils"]
    names += [f"layers.quantization.{kind}_kernel" for kind in ("fp8", "int8")]
    sys.modules.update({f"sglang.srt.{name}": rest for name in names})
    spec: Any = importlib.util.spec_from_file_location(
        "sglang_kernels", f"{folder()}/fused_moe_triton_kernels.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tiles(experts: int, inner: int, tokens: int, blocks: bool) -> list[dict[str, int]]:
    """Those that SGLang ships for this layer on Hopper, and two that are good on many layers."""
    few = tokens <= 16
    found = [
        (16 if few else 64, 128, 128, 16, 4, 4),
        (16, 64, 128, 1, 4, 5)
        if few
        else (128, 128, 128, 16, 8, 4)
        if blocks
        else (128, 256, 64, 16, 8, 4),
    ]
    for file in sorted(Path(folder() or "").glob(f"configs/*/E={experts},N={inner},*_H[12]00*")):
        if ("block_shape" in file.name) if blocks else ("dtype" not in file.name):
            tile = json.loads(file.read_text())[str(tokens)]
            found.append(tuple(tile[name] for name in _TILE))
    return [dict(zip(_TILE, tile, strict=True)) for tile in dict.fromkeys(found)]


def sorted_pairs(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs by expert, padded to whole blocks; each block's expert; and how many there are."""
    keys, pairs = ids.flatten().sort(stable=True)
    counts = keys.bincount(minlength=experts)
    blocks = -(-counts // block)
    shifts = (blocks * block - counts).cumsum(0) - (blocks * block - counts)
    most = min(len(pairs) + experts * (block - 1), len(pairs) * block)
    padded, owners = pairs.new_full((most,), len(pairs)), pairs.new_zeros(-(-most // block))
    padded[torch.arange(len(pairs), device=ids.device) + shifts[keys]] = pairs
    owners[: blocks.sum()] = torch.repeat_interleave(blocks)
    return padded.int(), owners.int(), (blocks.sum() * block).int()[None]


def layer(tile: dict[str, int], all_ids: list[Tensor], experts: int) -> Callable[..., Tensor]:
    """It takes the arguments of `fused_experts`, with one of `all_ids`."""
    import triton.language

    plans = {ids: sorted_pairs(ids, experts, tile["BLOCK_SIZE_M"]) for ids in all_ids}
    in_order = torch.arange(all_ids[0].numel(), device="cuda").view(all_ids[0].shape)

    def forward(x: Tensor, ids: Tensor, weights: Tensor, **given: Any) -> Tensor:
        def project(name: str, rows: Tensor) -> Tensor:
            weight, scale, last = given[f"{name}_proj"], given.get(f"{name}_scale"), name == "down"
            out = x.new_empty(*ids.shape, weight.shape[1])
            kernels().invoke_fused_moe_kernel(
                *(rows, weight, None, out if last else out.flatten(0, 1), None, scale, None),
                *(weights, ids, *plans[ids], last, 1 if last else ids.shape[1], dict(tile)),
                compute_type=triton.language.bfloat16,
                use_fp8_w8a8=scale is not None,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=None if scale is None else [128, 128],
                filter_expert=False,
            )
            return out

        hidden = silu_mul(*project("gate_up", x).flatten(0, 1).chunk(2, 1))
        return combine(project("down", hidden).flatten(0, 1), [in_order])

    return forward
