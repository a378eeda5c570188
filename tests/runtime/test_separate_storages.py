"""The native test that written storages lie apart agrees with a comparison of every pair."""

import random

import torch

from fuseline.runtime import separate_storages


def test_random_spans():
    memory, chance, answers = bytearray(200), random.Random(0), set()
    base = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()

    def meet(a, b):
        return a[0] < b[1] and b[0] < a[1]

    for _ in range(300):
        spans = [(start := chance.randrange(180), start + chance.randint(1, 20)) for _ in range(5)]
        others = sorted((start := chance.randrange(180), start + 10) for _ in range(2))
        written = set(chance.sample(range(5), 2))
        inputs = [torch.frombuffer(memory, dtype=torch.uint8, offset=a, count=b - a) for a, b in spans]
        check = separate_storages.checker(
            range(1, 6), {at + 1 for at in written}, [(base + a, base + b) for a, b in others]
        )
        rivals = ((spans[at], rival) for at in written for rival in spans[:at] + spans[at + 1 :] + others)
        answers.add(wanted := not any(meet(*pair) for pair in rivals))
        assert check((7, *inputs)) == wanted
    assert answers == {False, True}
