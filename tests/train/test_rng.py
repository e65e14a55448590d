import jax
import optax

import trainer
from tests.toy import Mlp, arrays, logged, make_trainer

STREAMS = trainer.RngStreams(
    [trainer.RngStream("noise", eval=True), trainer.RngStream("fixed", per_step=False)], seed=1
)


def key(streams, name, *moment):
    return tuple(jax.random.key_data(streams.keys(*moment)[name]).tolist())


def test_each_mode_gets_its_own_streams():
    assert set(STREAMS.keys("init")) == {"params", "dropout", "default"}
    assert set(STREAMS.keys("train")) == {"dropout", "default", "noise", "fixed"}
    assert set(STREAMS.keys("eval")) == {"default", "noise"}


def test_a_key_depends_on_seed_name_mode_step_and_microbatch_and_on_nothing_else():
    alone = trainer.RngStreams([trainer.RngStream("noise")], seed=1)
    assert key(STREAMS, "noise", "train", 3) == key(alone, "noise", "train", 3)
    keys = {
        key(STREAMS, "noise", "train", 3),
        key(STREAMS, "noise", "train", 4),
        key(STREAMS, "noise", "train", 3, 1),
        key(STREAMS, "noise", "eval", 3),
        key(STREAMS, "dropout", "train", 3),
        key(trainer.RngStreams(STREAMS.streams, seed=2), "noise", "train", 3),
    }
    assert len(keys) == 6
    assert key(STREAMS, "fixed", "train", 3, 1) == key(STREAMS, "fixed", "train", 4)


def test_dropout_differs_from_step_to_step_unless_its_stream_is_fixed(tmp_path):
    ds = trainer.data.InMemory(data=arrays(4), batch_size=4, shuffle=False)
    for per_step, distinct in [(True, 3), (False, 1)]:
        streams = trainer.RngStreams([trainer.RngStream("dropout", init=True, per_step=per_step)])
        workdir = tmp_path / str(per_step)
        fields = {"model": Mlp(dropout=0.5), "optimizer": optax.sgd(0.0), "num_train_steps": 3}
        make_trainer(train_ds=ds, rng_streams=streams, workdir=workdir, **fields).train()
        assert len({row["losses/fit"] for row in logged(workdir)}) == distinct
