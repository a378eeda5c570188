"""A key-value cache while it grows in place."""

import copy
import pickle

import pytest
import torch
import transformers
from harness import assert_same, sample

from fuseline.compiler.capture.huggingface import growing_caches


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_growing_layer_is_plain_and_goes_its_own_way(copied):
    cache, old, new = transformers.DynamicCache(), sample(1, 2, 5, 4), sample(1, 2, 1, 4)
    cache.update(old, -old, 0)
    names = sorted(vars(cache.layers[0]))
    growing_caches.make_room(cache, 1, [])
    twin = copied(layer := cache.layers[0])
    assert (type(twin), sorted(vars(twin))) == (transformers.DynamicLayer, names)
    layer.update(new, new)
    twin.update(-new, -new)
    assert_same([layer.keys, twin.values], [torch.cat([old, new], 2), -torch.cat([old, new], 2)], exact=True)
