import shutil

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from tests.toy import arrays, logged, make_trainer


def test_tensorboard_shows_each_step_of_a_resumed_run_once_and_the_summaries(tmp_path):
    data = arrays() | {"image": np.ones((20, 2, 2)), "text": np.tile(list(b"<b>hi"), (20, 1))}
    run = make_trainer(
        workdir=tmp_path,
        train_ds=trainer.data.InMemory(data=data, batch_size=4),
        writers=[trainer.writers.TensorBoard()],
        checkpointer=trainer.checkpoints.Checkpointer(save_interval_steps=5),
        log_summaries_every=5,
        train_summaries={
            "grads": trainer.summaries.Histogram(values="grads"),
            "image": trainer.summaries.Images(images="batch.image"),
            "text": trainer.summaries.Text(ids="batch.text", count=1),
        },
    )
    run.train()
    for file in (tmp_path / "tensorboard" / "train").iterdir():  # Files are read in the order of their names' times.
        file.rename(file.with_name("events.out.tfevents.0"))
    shutil.rmtree(tmp_path / "checkpoints" / "10")
    run.train()

    events = EventAccumulator(str(tmp_path / "tensorboard" / "train"), size_guidance={"histograms": 0}).Reload()
    scalars = [(event.step, event.value) for event in events.Scalars("losses/fit")]
    assert scalars == [(row["step"], np.float32(row["losses/fit"])) for row in logged(tmp_path)]
    assert [(event.step, event.histogram_value.num) for event in events.Histograms("summaries/grads")] == [
        (5, 41),
        (10, 41),
    ]
    assert events.Images("summaries/image")[-1].height == 2
    assert events.Tensors("summaries/text/text_summary")[-1].tensor_proto.string_val == [b"<pre>&lt;b&gt;hi</pre>"]
