"""One mixture-of-experts layer, routing included, captured in a CUDA graph.

Nothing in the layer waits for the GPU, so one graph serves every routing of a batch size. Without
a GPU the layer runs eagerly. Either way it is checked against plain PyTorch.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, silu

from oprack import moe_gather
from oprack.moe_gather import combine, dispatch, silu_mul


class MoeLayer(nn.Module):
    def __init__(self, width: int, expert_width: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * expert_width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, width, expert_width) * expert_width**-0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = self.router(x).float().topk(self.top_k)
        return logits.softmax(-1), ids

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        rows, plan = dispatch(x, ids, len(self.down))
        gate, up = grouped_mm(rows, self.gate_up.mT, offs=plan.offsets).chunk(2, dim=1)
        rows = grouped_mm(silu_mul(gate, up), self.down.mT, offs=plan.offsets)
        return combine(rows, plan, weights)

    def plainly(self, x: Tensor) -> Tensor:
        """The same result in fp32, from every expert on every token."""
        weights, ids = self.route(x)
        dense = weights.new_zeros(len(x), len(self.down)).scatter(1, ids, weights)
        gate, up = (x.float() @ self.gate_up.float().mT).chunk(2, dim=-1)
        return torch.einsum("te,etd->td", dense, (silu(gate) * up) @ self.down.float().mT)


def captured(layer: nn.Module, example: Tensor) -> Callable[[Tensor], Tensor]:
    x, graph = example.clone(), torch.cuda.CUDAGraph()
    layer(x)  # Libraries set themselves up in their first call.
    with torch.cuda.graph(graph):
        out = layer(x)

    def replay(tokens: Tensor) -> Tensor:
        x.copy_(tokens)
        graph.replay()
        return out

    return replay


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available() and moe_gather.build_info()["cuda"]
    device = "cuda" if on_gpu else "cpu"
    # On other GPUs, PyTorch's grouped product reads its offsets on the host.
    graphed = on_gpu and torch.cuda.get_device_capability()[0] in (9, 10)
    torch.manual_seed(0)
    layer = MoeLayer(width=256, expert_width=128, experts=24, top_k=4).to(device, torch.bfloat16)
    batches = torch.randn(3, 100, 256, dtype=torch.bfloat16, device=device)
    run = captured(layer, batches[0]) if graphed else layer

    for number, x in enumerate(batches, 1):
        expected = layer.plainly(x)
        error = ((run(x) - expected).norm() / expected.norm()).item()
        moe_gather.check_errors()  # A replay cannot raise what its kernels find.
        if not error < 0.01:
            raise SystemExit(f"FAILED batch {number}: relative error {error:.1e}")
        print(f"ok  batch {number}: relative error {error:.1e}")
    print(f"The layer agrees with PyTorch, {'in a CUDA graph' if graphed else 'run eagerly'}.")


if __name__ == "__main__":
    main()
