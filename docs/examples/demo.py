"""Run all the wheels on generated data, on the GPU if there is one, against plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from oprack import tbe_training as tbe
from oprack.cutlass_quantize import f8f8bf16_rowwise, quantize_fp8_per_row
from oprack.jagged_cumsum import asynchronous_complete_cumsum
from oprack.moe_gather import gather_scale_dense_tokens
from oprack.permute_embeddings import regroup_keyed_tensor
from oprack.rowwise_quantize import (
    FloatToFused8BitRowwiseQuantized,
    Fused8BitRowwiseQuantizedToFloat,
)
from oprack.tbe_inference import IntNBitTableBatchedEmbeddingBagsCodegen


def check(what: str, ours: Tensor, plain: Tensor, tolerance: float = 1e-6) -> None:
    error = ((ours.double() - plain.double()).norm() / plain.double().norm()).item()
    if not (ours.shape == plain.shape and error <= tolerance):
        raise SystemExit(f"FAILED {what}: relative error {error:.1e}, above {tolerance:.0e}")
    print(f"ok  {what:58} relative error {error:.1e}")


def recommender_step(device: str) -> None:
    batch, rows, width, rate = 256, 1000, 64, 0.1
    lengths = torch.randint(10, (2 * batch,), dtype=torch.int32, device=device)
    ids = torch.randint(rows, (int(lengths.sum()),), dtype=torch.int32, device=device)
    offsets = asynchronous_complete_cumsum(lengths)
    check(
        "jagged_cumsum: lengths to offsets", offsets, functional.pad(lengths.cumsum(0), (1, 0)), 0
    )

    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    if device == "cuda":
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place)], [0, 0], learning_rate=rate
    )
    tables.init_embedding_weights_uniform(-1, 1)
    (table,) = tables.split_embedding_weights()
    twin = table.clone().requires_grad_()
    pooled = tables(ids, offsets)
    clicks, views = functional.embedding_bag(ids, twin, offsets[:-1], mode="sum").chunk(2)
    check("tbe_training: two features pooled from one table", pooled, torch.cat([clicks, views], 1))

    names = ["clicks", "views"]
    (tower,) = regroup_keyed_tensor([pooled], [names], [[width, width]], [["views", *names]])
    plain_tower = torch.cat([views, clicks, views], 1)
    check("permute_embeddings: regrouped by name", tower, plain_tower)

    grad = torch.randn_like(tower)
    (twin_grad,) = torch.autograd.grad(plain_tower, twin, grad)
    torch.autograd.backward(tower, grad)
    check("tbe_training: the table after the fused SGD step", table, twin - rate * twin_grad)

    received = Fused8BitRowwiseQuantizedToFloat(FloatToFused8BitRowwiseQuantized(tower))
    check("rowwise_quantize: embeddings sent in 8 bits", received, plain_tower, 2**-7)
    served = IntNBitTableBatchedEmbeddingBagsCodegen.from_trained(tables)
    plain = functional.embedding_bag(ids, table, offsets[:-1], mode="sum").chunk(2)
    check(
        "tbe_inference: the table served in 8 bits",
        served(ids, offsets),
        torch.cat(plain, 1),
        2**-7,
    )


def expert_layer(device: str) -> None:
    count, width, top_k = 128, 512, 2
    x = torch.randn(count, width, dtype=torch.bfloat16, device=device)
    scores = torch.randn(count, 8, device=device).softmax(1)
    experts, pairs = scores.topk(top_k).indices.flatten().sort(stable=True)
    tokens = pairs // top_k
    routed = gather_scale_dense_tokens(x, tokens, experts, scores)
    plain = (x[tokens] * scores[tokens, experts, None]).bfloat16()
    check("moe_gather: tokens gathered and scaled for their experts", routed, plain, 0)

    weight = torch.randn(1024, width, dtype=torch.bfloat16, device=device)
    (xq, x_scale), (wq, w_scale) = quantize_fp8_per_row(routed), quantize_fp8_per_row(weight)
    x_back, w_back = xq.float() * x_scale[:, None], wq.float() * w_scale[:, None]
    check("cutlass_quantize: rounded to FP8 (4 significant bits)", x_back, routed, 2**-4)
    product = f8f8bf16_rowwise(xq, wq, x_scale, w_scale)
    check("cutlass_quantize: FP8 product in bf16 (8 bits)", product, x_back @ w_back.T, 2**-8)


def main() -> None:
    on_gpu = torch.cuda.is_available() and tbe.build_info()["cuda"]
    device = "cuda" if on_gpu else "cpu"
    print(f"Running on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.")
    if torch.cuda.is_available() and not on_gpu:
        print("There is a GPU, but the wheels are CPU-only: see `oprack doctor`.")
    torch.manual_seed(0)
    recommender_step(device)
    expert_layer(device)
    print("All the wheels agree with plain PyTorch.")


if __name__ == "__main__":
    main()
