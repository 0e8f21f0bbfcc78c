"""Random arguments that several test files use."""

import torch


def routed(tokens, width, experts, pairs, dtype=torch.float32, scores=None, index=torch.int32):
    return (
        torch.randn(tokens, width).to(dtype),
        torch.randint(max(tokens, 1), (pairs,), dtype=index),
        torch.randint(experts, (pairs,), dtype=index),
        torch.rand(tokens, experts).to(scores or dtype),
    )


def gate_and_up(rows, width, dtype=torch.float32):
    return torch.randn(rows, width).mul(3).to(dtype), torch.randn(rows, width).to(dtype)


def valid_rows(valid, *tensors):
    return [tensor[: None if valid is None else int(valid)] for tensor in tensors]


def with_zeros_up_to(count, rows):
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
