"""Cached tables beside plain ones. Without a GPU, the cache's own code runs on CPU tensors."""

from unittest import mock

import torch
from tbe_twin import PLACES, batch_for, build, stored

from oprack.tbe_training import ComputeDevice, split_tables
from oprack.testing import assert_same_bits

SHAPES = [(500, 8), (70, 8), (9, 8), (300, 8)]
MIXED = ["cached", "cuda", "managed", "cached"]


def build_cached(device, shapes=SHAPES, where="cached", **options):
    if device == "cuda":
        return build(shapes, where, **options)
    locations = {ComputeDevice.CPU: split_tables._LOCATIONS[ComputeDevice.CUDA]}
    places = {name: (location, ComputeDevice.CPU) for name, (location, _) in PLACES.items()}
    with mock.patch.dict(split_tables._LOCATIONS, locations), mock.patch.dict(PLACES, places):
        return build(shapes, where, **options)


class Pair:
    """A module with a cache, and one without, which must agree in every bit."""

    def __init__(self, device, shapes=SHAPES, where="cached", **options):
        self.cached = build_cached(device, shapes, where, **options)
        self.plain = build(shapes, device, **options)
        self.cached.load_state_dict(self.plain.state_dict())

    def both(self, action):
        assert_same_bits(action(self.cached), action(self.plain))

    def train(self, batch=None, sizes=None, call=None):
        indices, offsets = batch or batch_for(self.plain, sizes or 40)
        factors = torch.rand(len(indices), device=indices.device)

        def step(module):
            weights = factors.clone().requires_grad_()
            forward = call if call is not None and module is self.cached else module
            output = forward(indices, offsets, weights, None, sizes)
            output.float().square().sum().backward()
            return output.detach(), weights.grad

        self.both(step)

    def assert_same_state(self):
        self.both(stored)
