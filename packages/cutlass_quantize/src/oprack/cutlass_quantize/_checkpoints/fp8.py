"""`quant_method: "fp8"`: by blocks, as DeepSeek and Qwen3 publish it, or by tensor."""

from collections.abc import Callable

from .eight_bits import read_blocks, read_rows
from .saved_layer import Build, SavedLayer, Settings


def reader(config: Settings) -> Callable[[SavedLayer], Build]:
    config.choose("fmt", among=["e4m3"], default="e4m3")
    config.choose("activation_scheme", among=["dynamic", "static"], default="dynamic")
    config.choose("scale_fmt", among=["float", "ue8m0"], default="float")
    blocks = config.get("weight_block_size") is not None and config.block_size("weight_block_size")

    def read(layer: SavedLayer) -> Build:
        layer.check_not_among(config.get("modules_to_not_convert", "ignored_layers"))
        layer.drop("activation_scale", "input_scale")
        # Both are multiplied by, whatever the name says.
        scale = "weight_scale" if "weight_scale" in layer.tensors else "weight_scale_inv"
        if blocks:
            return read_blocks(layer, scale, blocks)
        return read_rows(layer, "fp8", scale, per_tensor=True)

    return read
