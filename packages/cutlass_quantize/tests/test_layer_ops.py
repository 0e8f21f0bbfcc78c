"""The ops that quantize a layer's input and multiply by its weight."""

import gemm_cases as cases
import pytest
import torch
from gemm_cases import E4M3, Gemm, integers, scales

from oprack.cutlass_quantize import f8f8bf16_rowwise, quantize_fp8_group, quantize_fp8_per_row
from oprack.testing import FLOATS, BadInput, assert_same_bits, to_device


class TestFp8LayerOp(Gemm):
    """What `Fp8Linear` runs. Its input quantizes to small integers, so that sums are exact."""

    name = "_fp8_linear"

    @staticmethod
    def operands(leading, n, k):
        x = integers(*leading, k, dtype=torch.bfloat16)
        if k:
            x[..., 0] = 448
        w = integers(n, k, dtype=torch.float32) * (torch.arange(k) > 0)
        return x * cases.powers_of_two(*leading, 1).bfloat16(), w.to(E4M3), scales(n, 1), scales(n)

    @staticmethod
    def exact(x, w, w_scale, bias):
        codes, x_scale = quantize_fp8_per_row(x.detach())
        return cases.rowwise(codes, w, x_scale, w_scale, bias)

    def compare_accepted(self, arguments, actual, expected):
        """Damaged input is no longer exact, so this asks for the bits of the two ops instead."""
        x, w, *others = to_device(arguments, self.device)
        codes, x_scale = quantize_fp8_per_row(x)
        assert_same_bits(actual, [f8f8bf16_rowwise(codes, w, x_scale, *others).cpu()])

    def check_accepted(self, arguments):
        self.device = arguments[0].device
        super().check_accepted(arguments)

    def bad_arguments(self):
        x, w, w_scale, bias = self.operands((4,), 8, 16)
        return [
            BadInput("the input of shape [4, 15] and the weight of", (x[:, 1:], w, w_scale, bias)),
            BadInput("weight_scale must have 8 elements", (x, w, w_scale[1:], bias)),
        ]


class TestInt8LayerOp(Gemm):
    name = "_int8_linear"
    bad_arguments = TestFp8LayerOp.bad_arguments

    @staticmethod
    def operands(leading, n, k):
        x, w, _ = cases.int8_operands(leading, n, k)
        x = x.clamp(min=-127).bfloat16()
        x[..., :1] = 127
        return x * cases.powers_of_two(*leading, 1).bfloat16(), w, scales(n, 1), scales(n)

    @staticmethod
    def exact(x, w, w_scale, bias):
        x = x.detach().float()
        amax = torch.nn.functional.pad(x, (0, 1)).abs().amax(-1, keepdim=True)
        x_scale = amax.nan_to_num(torch.inf, torch.inf).clamp(min=1e-30) / torch.tensor(127.0)
        codes = (x * (1 / x_scale)).round().nan_to_num(0)
        return cases.rowwise(codes, w, x_scale, w_scale, bias)


class TestBlockFp8LayerOp(Gemm):
    """Each group of its input quantizes to small integers, so that sums are exact."""

    name = "_block_fp8_linear"

    def shapes(self):
        return super().shapes() | {"other-blocks": ((7,), 100, 200, (1, 32, 64), False)}

    @staticmethod
    def operands(leading, n, k, blocks=(1, 128, 128), bias=True):
        x, w, x_scale, w_scale, *_ = cases.blockwise_operands(leading, n, k, blocks)
        x, w = x.bfloat16(), (w.float() * (torch.arange(k) % blocks[2] > 0)).to(E4M3)
        x[..., :: blocks[2]] = 448
        factors = cases.spread(x_scale, 1, blocks[2], (len(x_scale), k)).view(x.shape)
        return x * factors.bfloat16(), w, w_scale, scales(n) if bias else None, *blocks[1:]

    @staticmethod
    def exact(x, w, w_scale, bias, block_n, block_k):
        codes, x_scale = quantize_fp8_group(x.detach(), block_k)
        product = cases.blockwise(codes, w, x_scale, w_scale, 1, block_n, block_k)
        return product if bias is None else product + bias.flatten()

    def bad_arguments(self):
        x, w, w_scale, bias, *blocks = self.operands((4,), 8, 16)
        return [
            BadInput("weight_scale must have shape [1, 1]", (x, w, w_scale[1:], bias, *blocks)),
            BadInput("bias must have 8 elements", (x, w, w_scale, bias[1:], *blocks)),
            BadInput("block_k must be positive", (x, w, w_scale, bias, 128, 0)),
        ]


class TestInt4LayerOp(Gemm):
    name, reported_as = "_int4_linear", "Int4Linear"

    def shapes(self):
        return super().shapes() | {"in-order": ((2, 3), 136, 1152, False)}

    @staticmethod
    def operands(leading, n, k, shuffled=True):
        *operands, _ = cases.bf16_int4_operands(leading, n, k, bias=torch.bfloat16)
        return *operands, 128, torch.randperm(k).int() if shuffled else None

    @staticmethod
    def exact(x, w, scale, zero, bias, group_size, order):
        columns = x if order is None else x[..., order]
        return cases.bf16_int4(columns, w, scale, zero, bias, group_size).view(
            *x.shape[:-1], len(w)
        )

    def bad_arguments(self):
        *others, order = self.operands((4,), 8, 256)
        return [
            BadInput("weight_order must have shape [256]", (*others, order[1:])),
            BadInput("weight_order must be int32 or int64", (*others, order.float())),
        ]

    def bad_contents(self):
        x, *others, order = self.operands((4,), 8, 256)
        zeroed = self.reference(x.index_fill(1, order[5].long(), 0), *others, order)
        order[5] = 256
        return [BadInput("weight_order[5] is 256, outside [0, 256)", (x, *others, order), zeroed)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n"), [(20, 300), (70, 136), (353, 321), (1300, 2040), (2040, 4088)])
def test_the_block_layers_bias_goes_by_channel_in_every_tile(device, m, n, dtype):
    x, w, w_scale, bias, *blocks = TestBlockFp8LayerOp.operands((m,), n, 256)
    arguments = to_device((x, w, w_scale, (100 * bias).to(dtype), *blocks), device)
    result = torch.ops.oprack._block_fp8_linear(*arguments)
    cases.assert_within_an_ulp(result, TestBlockFp8LayerOp.exact(*arguments))
