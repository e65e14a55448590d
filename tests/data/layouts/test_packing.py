import numpy as np
import pytest

from trainer.data.layouts import packing


@pytest.mark.parametrize("seed", range(20))
def test_every_example_gets_one_place_that_the_fixed_shapes_can_hold(seed):
    random = np.random.RandomState(seed)
    sizes = np.ceil(random.lognormal(random.uniform(1, 6), random.uniform(0.05, 1.2), 200)).astype(int)
    batch_size, limit, shards = random.choice([1, 7, 19, 90]), random.choice([16, 256, 1024]), random.choice([1, 3, 20])
    packer = packing.fit(sizes, batch_size, limit, shards, multiple=random.choice([32, 512]))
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


def test_an_update_of_the_longest_examples_needs_the_whole_capacity():
    packer = packing.Packer(widths=(4096,), limit=4096, shards=256, batch_size=2048, smallest=20, largest=2048)
    assert len(packer.plan([2048] * 2048)) == packer.capacity(4096) == 4


@pytest.mark.parametrize("seed", range(3))
def test_many_devices_get_no_more_microbatches_than_the_tokens_need(seed):
    sizes = np.random.RandomState(seed).lognormal(6, 0.8, 4000).clip(20, 2048).astype(int)
    sizes = sizes[sizes.cumsum() < 0.99 * 256 * 4096].tolist()
    packer = packing.Packer(widths=(4096,), limit=4096, shards=256, batch_size=len(sizes), smallest=20, largest=2048)
    assert len(packer.plan(sizes)) == 1


def test_rows_with_room_to_spare_share_the_examples_evenly():
    packer = packing.Packer(widths=(1024,), limit=1024, shards=4, batch_size=8, smallest=100, largest=170)
    sizes = [100, 110, 120, 130, 140, 150, 160, 170]
    ((_, rows),) = packer.plan(sizes)
    assert [sum(sizes[item] for item in row) for row in rows] == [270] * 4


def test_widths_follow_the_devices_multiple_and_number_unless_the_limit_is_lower():
    sizes = np.random.RandomState(0).randint(20, 900, 1000)
    widths = packing.fit(sizes, 8, 4096, 1, multiple=512, most_widths=2).widths
    assert len(widths) <= 2 and all(width % 512 == 0 for width in widths)
    assert packing.fit(sizes // 10, 8, 128, 1, multiple=512, most_widths=1).widths == (128,)
