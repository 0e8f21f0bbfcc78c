"""One rank of the runs in torchrec_cases.py.

torchrun ... torchrec_worker.py <device> <results file> train | comms
torchrun ... torchrec_worker.py <device> <results file> checkpoints <folder to save> [<to resume>]
"""

import contextlib
import os
import sys
from dataclasses import dataclass, replace
from unittest import mock

import fbgemm_gpu
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable
from torchrec_cases import (
    CACHED,
    CASES,
    CHECKPOINTED,
    COMMS,
    EPS,
    KEYS,
    RATE,
    STEPS,
    TABLES,
    batch_of,
    initial_state,
    loss_of,
)

from oprack.testing.processes import leave_process_group

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "rowwise_adagrad": (RowWiseAdagrad, {"eps": EPS}),
    "adam": (torch.optim.Adam, {"eps": EPS}),
}


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor
    targets: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device), self.targets.to(device))

    def record_stream(self, stream):
        self.features.record_stream(stream)
        self.targets.record_stream(stream)


def batch(case, step):
    features, targets = batch_of(case, step, dist.get_rank())
    ids, lengths, weights, bags_of_samples = zip(*features.values(), strict=True)
    options = {"weights": torch.cat(weights)} if case.weighted else {}
    if case.variable_batch:
        options["stride_per_key_per_rank"] = [[len(each)] for each in lengths]
        options["inverse_indices"] = (KEYS, torch.stack(bags_of_samples))
    ids, lengths = (torch.cat(parts).to(case.index_dtype) for parts in (ids, lengths))
    return Batch(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths, **options), targets)


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        kind = torchrec.EmbeddingBagConfig if case.pooled else torchrec.EmbeddingConfig
        configs = [
            kind(name=name, num_embeddings=rows, embedding_dim=case.width, feature_names=features)
            for name, (rows, features, _) in TABLES.items()
        ]
        self.pooled, meta = case.pooled, torch.device("meta")
        if case.pooled:
            for config in configs:
                config.pooling = torchrec.PoolingType[case.pooling_of(config.name).upper()]
            self.tables = torchrec.EmbeddingBagCollection(configs, case.weighted, meta)
        else:
            self.tables = torchrec.EmbeddingCollection(configs, meta)
        self.head = torch.nn.Parameter(torch.zeros(len(KEYS) * case.width, device=DEVICE))

    def forward(self, batch):
        found = self.tables(batch.features)
        embeddings = [
            found[key] if self.pooled else found[key].to_padded_dense(3).sum(1) for key in KEYS
        ]
        loss = loss_of(embeddings, self.head, batch.targets)
        return loss, loss.detach()


def local_parts(model):
    """(name, the part's place in the whole, its values) for what this rank holds."""
    for key, tensor in model.state_dict().items():
        name = key.removesuffix(".weight").rpartition(".")[2]
        if not isinstance(tensor, ShardedTensor):
            yield name, ..., tensor
            continue
        for shard in tensor.local_shards():
            corner, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            place = tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))
            yield name, place, shard.tensor


@contextlib.contextmanager
def caching_on_the_cpu():
    """TorchRec asks for HOST tables there, whatever the plan says. This gives them the cache."""
    from oprack.tbe_training import ComputeDevice, EmbeddingLocation, split_tables

    caching, usual = (
        EmbeddingLocation.MANAGED_CACHING,
        SplitTableBatchedEmbeddingBagsCodegen.__init__,
    )

    def init(self, embedding_specs, **options):
        usual(self, [(*spec[:2], caching, spec[3]) for spec in embedding_specs], **options)

    with (
        mock.patch.dict(split_tables._LOCATIONS, {ComputeDevice.CPU: [caching]}),
        mock.patch.object(SplitTableBatchedEmbeddingBagsCodegen, "__init__", init),
    ):
        yield


def build(case, seed=0):
    model, ranks = Model(case), dist.get_world_size()
    kind, options = OPTIMIZERS[case.optimizer]
    apply_optimizer_in_backward(kind, model.tables.parameters(), {"lr": RATE, **options})
    placed = {}
    if case.sharding:
        types = {f"embedding_table_{what}_type": case.index_dtype for what in ("index", "offset")}
        sharder = EmbeddingBagCollectionSharder if case.pooled else EmbeddingCollectionSharder
        kernel = case.compute_kernel
        if kernel == CACHED:
            types |= {"cache_load_factor": 0.0005, "prefetch_pipeline": case.pipelined}
        placements = {
            # Each rank gets a SUM and a MEAN table.
            "table_wise": lambda i: sharding_plan.table_wise(i % ranks, compute_kernel=kernel),
            "row_wise": lambda i: sharding_plan.row_wise(),
            "column_wise": lambda i: sharding_plan.column_wise([i % ranks, (i + 1) % ranks]),
            "data_parallel": lambda i: sharding_plan.data_parallel(),
        }
        codecs = None
        if case.comms:
            config = QCommsConfig(*map(CommType, case.comms), fp8_quantize_dim=32)
            codecs = get_qcomm_codecs_registry(config)
        sharder = sharder(fused_params=types, qcomm_codecs_registry=codecs)
        plan = sharding_plan.construct_module_sharding_plan(
            model.tables,
            {name: placements[case.sharding](i) for i, name in enumerate(TABLES)},
            sharder,
            device_type=DEVICE.type,
        )
        placed = {"plan": ShardingPlan({"tables": plan}), "sharders": [sharder]}
    pretends = case.compute_kernel == CACHED and DEVICE.type == "cpu"
    with caching_on_the_cpu() if pretends else contextlib.nullcontext():
        model = DistributedModelParallel(model, device=DEVICE, **placed)
    state = initial_state(case, seed)
    for name, place, values in local_parts(model):
        values.detach().copy_(state[name][place])
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense_sgd = KeyedOptimizerWrapper(dense, lambda values: torch.optim.SGD(values, lr=RATE))
    return model, CombinedOptimizer([model.fused_optimizer, dense_sgd])


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train(case, model, optimizer, steps):
    """Return the losses as [step, rank]."""
    batches, losses = (batch(case, step) for step in steps), []
    if case.pipelined:
        cached = case.compute_kernel == CACHED
        kind = PrefetchTrainPipelineSparseDist if cached else TrainPipelineSparseDist
        pipeline = kind(model, optimizer, DEVICE)
        with contextlib.ExitStack() as stack:
            if cached and DEVICE.type == "cpu":  # It prefetches only where it has streams.
                pipeline._data_dist_stream = torch.cpu.Stream()
                pipeline._data_dist_stream.device = DEVICE
                stack.enter_context(mock.patch.object(torch.Tensor, "record_stream"))
            losses = [pipeline.progress(batches) for _ in steps]
        assert pipeline._pipelined_modules
    for each in batches:
        optimizer.zero_grad()
        loss, value = model(each.to(DEVICE))
        loss.backward()
        optimizer.step()
        losses.append(value)
    return torch.stack(from_all_ranks(torch.stack(losses).cpu()), dim=1)


def run(case):
    model, optimizer = build(case)
    buffers = []

    def note_buffer(module, arguments, keywords):
        buffers.append(keywords.get("vbe_output"))

    fused = [
        module
        for lookup in model.module.tables._lookups
        for module in lookup.modules()
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
    ]
    for module in fused:
        module.register_forward_pre_hook(note_buffer, with_kwargs=True)
    losses = train(case, model, optimizer, range(STEPS))
    parameters = {name: values.detach().clone() for name, values in model.named_parameters()}
    model.state_dict()  # It flushes any cache, which the parameters must not have needed.
    torch.testing.assert_close(dict(model.named_parameters()), parameters, rtol=0, atol=0)
    state = {
        name: torch.full_like(values, torch.nan) for name, values in initial_state(case).items()
    }
    mine = [(name, place, values.detach().cpu()) for name, place, values in local_parts(model)]
    for parts in from_all_ranks(mine):
        for name, place, values in parts:
            state[name][place] = values
    return {
        "losses": losses,
        "state": state,
        "shardings": sorted({p.sharding_type for p in model.plan.plan["tables"].values()}),
        "cached_rows": sum(module.cache_statistics().requested for module in fused),
        "shared_output_calls": sum(buffer is not None for buffer in buffers),
    }


def save_and_resume(name, save_in, resume_from=None):
    """The losses of the second half of training, run on from the first and from a checkpoint."""
    case, later = CHECKPOINTED[name], range(STEPS // 2, STEPS)
    if case.compute_kernel and DEVICE.type == "cpu" and "oprack" not in fbgemm_gpu.__version__:
        case = replace(case, compute_kernel=None)
    model, optimizer = build(case)
    train(case, model, optimizer, range(STEPS // 2))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    checkpoint.save(state, checkpoint_id=f"{save_in}/{name}")
    results = {"uninterrupted": train(case, model, optimizer, later)}
    if resume_from:
        model, optimizer = build(case, seed=1)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpoint.load(state, checkpoint_id=f"{resume_from}/{name}")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        results["resumed"] = train(case, model, optimizer, later)
    return results


if __name__ == "__main__":
    device, output, job, *folders = sys.argv[1:]
    DEVICE = torch.device("cpu")
    shares_a_gpu = device == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count()
    if shares_a_gpu:  # Each rank then plays a host of its own.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if device == "cuda":
        DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if device == "cuda" and not shares_a_gpu else "gloo")
    if job in ("train", "comms"):
        results = {name: run(case) for name, case in (CASES if job == "train" else COMMS).items()}
    else:
        results = {name: save_and_resume(name, *folders) for name in CHECKPOINTED}
    results["on oprack"] = from_all_ranks("oprack" in fbgemm_gpu.__version__)
    if dist.get_rank() == 0:
        torch.save(results, output)
    leave_process_group()
