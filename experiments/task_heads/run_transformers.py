"""Trains what `classify` or `qa` describes with transformers' Trainer, for the table in README.md.

python experiments/task_heads/run_transformers.py qa train_ds.path=train.json eval_ds.path=test.json num_train_steps=60

It needs the environment of `make parity`. Trainer gets our examples in our order, and our schedule. The new head, the
loss and the optimizer are its own. Our evaluator then scores its model, so that both sides have one measure.
"""

import sys
import tempfile

import transformers

from trainer import config

MODELS = {
    "classify": transformers.AutoModelForSequenceClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
}


def build(task, overrides):
    return config.build(config.override(config.load(task), overrides))


def train(task, ours, folder):
    dataset, schedule = ours.datasets.train, ours.schedules["learning_rate"]
    examples = [dataset.examples[n] for numbers in dataset.updates()[: ours.total_steps] for n in numbers]
    columns = ("input_ids", "token_type_ids", "labels", "start_positions", "end_positions")
    rows = [{k: v.tolist() for k, v in {**each.tokens, **each.values}.items() if k in columns} for each in examples]
    head = {}
    if task == "classify":
        head = {"id2label": dict(enumerate(ours.model.label_names)), "problem_type": ours.model.problem_type}
    # transformers counts padding among a span's candidates, so there each example is a microbatch of its own.
    size = 1 if task == "qa" else ours.train_ds.batch_size
    transformers.set_seed(ours.seed)
    theirs = transformers.Trainer(
        model=MODELS[task].from_pretrained(ours.model.pretrained, **head),
        processing_class=transformers.AutoTokenizer.from_pretrained(ours.model.pretrained),
        train_dataset=rows,
        args=transformers.TrainingArguments(
            output_dir=folder,
            max_steps=ours.total_steps,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=ours.train_ds.batch_size // size,
            train_sampling_strategy="sequential",
            learning_rate=schedule.peak,
            lr_scheduler_type=schedule.decay,
            warmup_steps=round(schedule.warmup_share * ours.total_steps),
            logging_steps=0.1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
    )
    theirs.model_accepts_loss_kwargs = False  # These models take **kwargs, but don't divide by the count in them.
    theirs.train()
    theirs.save_model(folder)


def main(task, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        train(task, build(task, overrides), folder)
        print(build(task, [*overrides, f"model.pretrained={folder}"]).evaluate(step=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
