import numpy as np
import pytest

from trainer.data import packing


@pytest.mark.parametrize("seed", range(12))
def test_every_example_gets_one_place_that_the_fixed_shapes_can_hold(seed):
    random = np.random.RandomState(seed)
    sizes = np.ceil(random.lognormal(random.uniform(1, 6), random.uniform(0.05, 1.2), 200)).astype(int)
    batch_size, limit, shards = random.randint(1, 20), random.choice([16, 256, 1024]), random.choice([1, 3, 4])
    packer = packing.fit(sizes, batch_size, limit, shards)
    extremes = [[sizes.min()] * batch_size, [sizes.max()] * batch_size]
    for update in [*random.choice(sizes, (20, batch_size)), *extremes]:
        plan = packer.plan([int(size) for size in update])
        assert sorted(item for _, rows in plan for row in rows for item in row) == list(range(batch_size))
        for width, rows in plan:
            assert len(rows) == shards and sum(used == width for used, _ in plan) <= packer.capacity(width)
            assert all(sum(update[item] for item in row) <= width and len(row) <= packer.slots(width) for row in rows)


def test_short_examples_do_not_pay_for_one_long_one():
    packer = packing.fit(np.array([60] * 99 + [8192]), batch_size=8, limit=512, shards=1)
    assert [width for width, _ in packer.plan([60] * 8)] in ([480], [512])
    assert sorted(width for width, _ in packer.plan([8192, *[60] * 7]))[-1] == 8192
