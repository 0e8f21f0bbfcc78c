"""Quantizes, shards and scripts a TorchRec model. It imports nothing of oprack's.

python serving_worker.py <device> <results file> [<results of another run, to load>]
"""

import io
import sys

import fbgemm_gpu
import torch
import torchrec
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.fx import Tracer
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

KEYS, WIDTH = ["user", "item", "history"], 32
TYPES = {"int8": torch.int8, "int4": torch.quint4x2, "int2": torch.quint2x4, "fp16": torch.float16}
LEAF = "IntNBitTableBatchedEmbeddingBagsCodegen"


class Model(torch.nn.Module):
    def __init__(self, pooled):
        super().__init__()
        kind = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        configs = [
            kind(name="users", num_embeddings=101, embedding_dim=WIDTH, feature_names=KEYS[:1]),
            kind(name="goods", num_embeddings=57, embedding_dim=WIDTH, feature_names=KEYS[1:]),
        ]
        collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        self.tables, self.pooled = collection(configs, device=DEVICE), pooled

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        found = self.tables(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        return found.values() if self.pooled else torch.cat([found[key].values() for key in KEYS])


def float_model(pooled, seed):
    model, random = Model(pooled), torch.Generator().manual_seed(seed)
    for table in model.parameters():
        table.data.copy_(torch.rand(table.shape, generator=random) - 0.5)
    return model


def quantized(kind, pooled=True, sharding=None, seed=0):
    dtypes = dict.fromkeys(("users", "goods"), TYPES[kind])
    model = float_model(pooled, seed)
    if sharding:  # A sharded model's state_dict has the scales apart.
        quant_prep_enable_quant_state_dict_split_scale_bias(model.tables)
    model = quantize_inference_model(model, per_table_weight_dtype=dtypes)
    if not sharding:
        return model
    constraints = {name: ParameterConstraints([sharding], min_partition=16) for name in dtypes}
    ranks = 2 if DEVICE.type == "cpu" else min(2, torch.cuda.device_count())
    weights = {key: value for key, value in model.state_dict().items() if ".tbes." not in key}
    model, _ = shard_quant_model(model, ranks, DEVICE.type, DEVICE.type, constraints=constraints)
    model.load_state_dict(weights, strict=False)
    return model


def scripted(model, leaves):
    traced = torch.fx.GraphModule(model, Tracer(leaf_modules=leaves).trace(model))
    return torch.jit.script(traced).save_to_buffer()


def tensors_of(state):
    """TorchRec wraps the bytes of INT4 and INT2 tables."""
    return {key: getattr(value, "elem", value).clone() for key, value in state.items()}


@torch.no_grad()
def main(output, other=None):
    random = torch.Generator().manual_seed(1)
    lengths = torch.randint(4, (3 * 9,), generator=random, dtype=torch.int32)
    ids = torch.randint(57, (int(lengths.sum()),), generator=random, dtype=torch.int32)
    batch = ids.to(DEVICE), lengths.to(DEVICE)
    results = {"on oprack": "oprack" in fbgemm_gpu.__version__, "outputs": {}, "archives": {}}
    for pooled in (True, False):
        results["float", pooled] = float_model(pooled, 0)(*batch)
        cases = [(kind, pooled, None) for kind in TYPES]
        cases += [
            ("int8", pooled, sharding)
            for sharding in ("table_wise", "row_wise", "column_wise")[: 2 + pooled]
        ]
        for case in cases:
            results["outputs"][case] = quantized(*case)(*batch)
    for sharding in (None, "row_wise"):
        model = quantized("int8", True, sharding)
        model(*batch)  # TorchRec sets itself up at the first call.
        results["keys", sharding] = sorted(model.state_dict())
        results["archives"][sharding, "leaf"] = scripted(model, [LEAF])
    model = quantized("int8")
    model.tables.register_tbes = False
    results["archives"][None, "traced"] = scripted(model, [])
    results["state"] = tensors_of(quantized("int8").state_dict())

    saved = torch.load(other) if other else results
    model = quantized("int8", seed=1)
    model.load_state_dict(saved["state"])
    results["loaded"] = {"state_dict": model(*batch)}
    for name, archive in saved["archives"].items():
        results["loaded"][name] = torch.jit.load(io.BytesIO(archive))(*batch)
    torch.save(results, output)


if __name__ == "__main__":
    DEVICE = torch.device(sys.argv[1])
    set_propogate_device(True)  # Otherwise TorchRec puts every shard on a GPU.
    main(*sys.argv[2:])
