"""bf16 tokens, each routed to k of E experts, with the pairs sorted by expert."""

from functools import partial

import torch
from torch import Tensor

from oprack.bench import Race, Row, find_peer
from oprack.moe_gather import gather_scale_dense_tokens


def torch_gather(x: Tensor, tokens: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
    return x[tokens] * scores[tokens, experts, None]


def gather(tokens: int, width: int, experts: int, k: int, device: str) -> Race:
    def inputs() -> tuple[Tensor, ...]:
        scores = torch.rand(tokens, experts, device=device)
        chosen, pairs = scores.topk(k).indices.flatten().sort(stable=True)
        x = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
        return x, (pairs // k).int(), chosen.int(), scores.bfloat16()

    peer = find_peer("fbgemm_gpu.experimental.gen_ai.moe")
    return Race(
        inputs=inputs,
        sides={
            "oprack": gather_scale_dense_tokens,
            "fbgemm": peer and peer.gather_scale_dense_tokens,
            "torch": torch.compile(torch_gather, dynamic=False),
        },
        floor_bytes=(1 + k) * tokens * width * 2 + k * tokens * 10,
    )


ROWS = [
    Row(
        "gather_scale_dense_tokens",
        f"T={t} D={d} E={e} k={k}",
        partial(gather, t, d, e, k),
        small=t <= 64,
    )
    for t, d, e, k in [(64, 5120, 16, 1), (16384, 5120, 128, 1), (4096, 7168, 256, 8)]
]
