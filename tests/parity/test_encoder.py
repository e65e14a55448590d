"""Five updates of each task head against transformers' Trainer, from the same weights and batches."""

import json

import jax
import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import logged, train_config
from trainer.core.microbatches import each_microbatch

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

STEPS, BATCH, RATE = 5, 4, 1e-3
STS = "train_ds.format.names=[genre,file,year,id,score,sentence1,sentence2]"
EMOTIONS = "train_ds.format.names=[text,labels,id]"
CASES = {
    "single": ("classify", "distilbert", "banking77/test.csv", []),
    "multi": ("classify", "bert", "goemotions/test.tsv", [EMOTIONS]),
    "pair": ("classify", "bert", "stsb-captions/sts-dev.csv", [STS]),
    "tag": ("tag", "distilbert", "wnut17/emerging.dev.conll", []),
    "qa": ("qa", "bert", "xquad-en/test.json", ["train_ds.max_length=256"]),
}
AUTO = {"classify": "SequenceClassification", "tag": "TokenClassification", "qa": "QuestionAnswering"}


def load(task, folder):
    model, info = getattr(transformers, f"AutoModelFor{AUTO[task]}").from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def features_of(example, family):
    features = {**example.tokens, **example.values}
    unused = ("positions", "context_span", *(["token_type_ids"] if family == "distilbert" else []))
    return {name: value.tolist() for name, value in features.items() if name not in unused}


@pytest.mark.parametrize("case", CASES)
def test_five_updates_and_the_export_match(case, shared_data, tmp_path):
    task, family, path, overrides = CASES[case]
    source = tiny_bert(tmp_path / "source", family)
    run, state = train_config(
        task,
        tmp_path / "run",
        *(f"model.pretrained={source}", f"train_ds.path={shared_data / path}", "eval_ds=None", *overrides),
        *(f"train_ds.batch_size={BATCH}", f"num_train_steps={STEPS}", f"schedules.learning_rate={RATE}"),
        "optimizer[2].factor=1",
    )
    dataset = run.datasets.train
    run.model.export(run.init_state().all_params, tmp_path / "start")
    rows = [features_of(dataset.examples[n], family) for numbers in dataset.updates()[:STEPS] for n in numbers]
    # transformers counts padding among a span's candidates, so there each example is a microbatch of its own.
    size = 1 if task == "qa" else BATCH
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    theirs = transformers.Trainer(
        model=load(task, tmp_path / "start"),
        train_dataset=rows,
        data_collator=(
            transformers.DataCollatorForTokenClassification if task == "tag" else transformers.DataCollatorWithPadding
        )(tokenizer),
        args=transformers.TrainingArguments(
            **{"output_dir": tmp_path / "theirs", "use_cpu": True, "report_to": "none", "save_strategy": "no"},
            **{"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCH // size, "logging_steps": 1},
            **{"learning_rate": RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"},
            max_steps=STEPS,
        ),
    )
    theirs.model_accepts_loss_kwargs = False  # These models take **kwargs, but don't divide by the count in them.
    theirs.train()
    for their_name, name in {"loss": "losses/total", "grad_norm": "metrics/grad_norm"}.items():
        expected = [row[their_name] for row in theirs.state.log_history if "loss" in row]
        np.testing.assert_allclose([row[name] for row in logged(tmp_path / "run")], expected, rtol=1e-3, err_msg=name)

    batch = next(each_microbatch(dataset.collator(1)(dataset.numbers[:1]).arrays))
    preds = jax.jit(run.model.apply)({"params": state.all_params}, batch)
    inputs = {name: torch.tensor([value]) for name, value in features_of(dataset.examples[0], family).items()}
    outputs = load(task, tmp_path / "run" / "export")(**inputs)
    for name, logits in preds.items():
        expected = outputs[name][0].detach()
        ours = logits[0] if task == "tag" else logits[0, 0]
        np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-5)


def test_texts_and_pairs_get_the_tokenizers_own_ids(shared_data, hub_model):
    from trainer.data import Classification, FileFormat

    name, path = hub_model("distilbert/distilbert-base-uncased"), shared_data / "stsb-captions" / "sts-dev.csv"
    names = FileFormat(names=["genre", "file", "year", "id", "score", "sentence1", "sentence2"])
    dataset = Classification(path=str(path), format=names, tokenizer=name, batch_size=1).dataset
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for line, example in zip(path.read_text().splitlines(), dataset.examples, strict=True):
        expected = tokenizer(*line.split("\t")[5:], return_token_type_ids=True)
        assert [example.tokens[key].tolist() for key in ("input_ids", "token_type_ids")] == [
            expected["input_ids"],
            expected["token_type_ids"],
        ]


def test_a_real_checkpoint_keeps_its_head(hub_model, tmp_path):
    from trainer import config

    name = hub_model("distilbert/distilbert-base-cased-distilled-squad")
    run = config.build(config.override(config.load("qa"), [f"model.pretrained={name}", "train_ds.batch_size=1"]))
    dataset = run.datasets.train
    batch = next(each_microbatch(dataset.collator(1)([0]).arrays))
    params = run.trainstep.init(batch, skip_optimizer=True).params
    expected = load("qa", name)(torch.tensor(dataset.examples[0].tokens["input_ids"][None])).start_logits[0].detach()
    ours = jax.jit(run.model.apply)({"params": params}, batch)["start_logits"]
    np.testing.assert_allclose(ours[0, 0, : len(expected)], expected, atol=1e-4)
    run.model.export(params, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["DistilBertForQuestionAnswering"]
