"""Tiny checkpoints in the published formats. A writer returns the weights that one stands for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, transformers
from torch import nn


def llama(dtype=torch.bfloat16, **options):
    """With biases, a tied head, and sizes that leave blocks and groups partial."""
    sizes = {"hidden_size": 192, "intermediate_size": 328, "num_hidden_layers": 1}
    model = tiny_model(
        "llama",
        dtype=dtype,
        **sizes | {"attention_bias": True, "tie_word_embeddings": True} | options,
    )
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.detach().normal_(std=0.02)
    return model


def edit(folder, change):
    """Calls `change(quantization_config, tensors)` on a checkpoint of one file."""
    config = json.loads((folder / "config.json").read_text())
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(config.setdefault("quantization_config", {}), state)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.contiguous() for k, v in state.items()}, folder / "model.safetensors")


def shard(folder):
    """Deal the tensors out in turn, so that no layer lies in one file."""
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    files = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(state)}
    for file in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write(model, folder, config, pack, left=("lm_head", "o_proj")):
    model.save_pretrained(folder)
    weights = {}

    def change(settings, state):
        settings.update(config)
        layers = dict(model.named_modules())
        for key in [key for key in state if key.endswith(".weight")]:
            layer = layers.get(name := key.removesuffix(".weight"))
            transposed = isinstance(layer, transformers.pytorch_utils.Conv1D)
            linear = transposed or isinstance(layer, nn.Linear) or ".experts." in key
            if linear and not name.endswith(left):
                weight = state.pop(key).float()
                tensors, weights[name] = pack(weight.T if transposed else weight)
                state |= {f"{name}.{key}": value for key, value in tensors.items()}

    edit(folder, change)
    return weights


def _words(values):
    """Eight values of the last dimension to a word, the first in its lowest bits."""
    values = nn.functional.pad(values.long(), (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (values << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _four_bits(weight, groups, dtype, symmetric):
    """Codes [N, K], zeros and scales [groups, N], and what they stand for."""
    scale = torch.stack([weight[:, groups == g].abs().amax(1) / 7 for g in range(groups.max() + 1)])
    scale = scale.to(dtype)
    z = torch.full(scale.shape, 8) if symmetric else torch.randint(7, 10, scale.shape)
    each_scale, each_z = scale.float()[groups].T, z[groups].T
    u = ((weight / each_scale).round() + each_z).clamp(0, 15)
    return u, z, scale, (u - each_z) * each_scale


def gptq(model, folder, scales=torch.float16, **settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False} | settings

    def pack(weight):
        inputs, size = weight.shape[1], config["group_size"]
        # Layers that have the same input have the same order.
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        order = shuffled if config.get("desc_act") else torch.arange(inputs)
        groups = order // (inputs if size == -1 else size)
        u, z, scale, restored = _four_bits(weight, groups, scales, config["sym"])
        z = z - int(config.get("checkpoint_format", "gptq").lower() == "gptq")
        tensors = {"qweight": _words(u).T, "qzeros": _words(z), "scales": scale}
        return tensors | {"g_idx": groups.int()}, restored

    return _write(model, folder, config, pack)


def awq(model, folder, scales=torch.float16, **settings):
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True} | settings

    def interleaved(values):
        return _words(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    def pack(weight):
        u, z, scale, restored = _four_bits(
            weight, torch.arange(weight.shape[1]) // 64, scales, False
        )
        return {"qweight": interleaved(u.T), "qzeros": interleaved(z), "scales": scale}, restored

    return _write(model, folder, config, pack)


def fp8(model, folder, scales=torch.float32, **settings):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]} | settings

    def pack(weight):
        down, along = config["weight_block_size"] or weight.shape
        scale = nn.functional.max_pool2d(weight.abs()[None], (down, along), ceil_mode=True)[0] / 440
        if scales.itemsize == 1:
            scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        else:
            scale = scale.to(scales)
        each = scale.float().repeat_interleave(down, 0).repeat_interleave(along, 1)
        each = each[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, "weight_scale_inv": scale.view(scales)}
        if not config["weight_block_size"]:
            tensors = {"weight": codes, "weight_scale": scale[0, 0], "input_scale": torch.ones(())}
        return tensors, codes.float() * each

    return _write(model, folder, config, pack)


def compressed_tensors(model, folder, **targets_by_preset):
    """Written, and read back, by the format's own library."""
    library = pytest.importorskip("compressed_tensors")
    tools = pytest.importorskip("compressed_tensors.quantization")
    ranges = pytest.importorskip("compressed_tensors.quantization.utils")
    config = tools.QuantizationConfig(
        config_groups=targets_by_preset, ignore=["lm_head", "re:.*o_proj"]
    )
    tools.apply_quantization_config(model, config)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        settings, weight = layer.quantization_scheme.weights, layer.weight.detach()
        block = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, settings.group_size),
            "block": settings.block_structure,
        }[settings.strategy]
        low, high = (
            sign
            * nn.functional.max_pool2d(sign * weight.float()[None], tuple(block), ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        for name, value in zip(
            ("scale", "zero_point"), ranges.calculate_qparams(low, high, settings), strict=True
        ):
            if hasattr(layer, f"weight_{name}"):
                target = getattr(layer, f"weight_{name}").detach()
                target.copy_(value.view(target.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.detach().fill_(0.01)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {name: layer.weight.detach().float() for name, layer in layers.items()}
