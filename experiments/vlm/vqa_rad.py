"""SFT of SmolVLM on VQA-RAD, with its accuracy on the yes/no questions before and after.

python -m trainer.main --cfg=experiments/vlm/vqa_rad.py --cfg.train_ds.path=train.json --cfg.eval_ds.path=test.json

The accuracy is `metrics/prefers_chosen/after` of the evaluator `yes_no`: the right answer is likelier than the other.
"""

from trainer import config

with config.imports():
    from yes_no import yes_no_pairs

    import trainer


def get_config():
    cfg = config.load("vlm_sft")
    cfg.train_ds.columns = {"image": "image_name", "prompt": "question", "completion": "answer"}
    cfg.train_ds.image_folder = "images"
    cfg.train_ds.max_pixels = 256 * 256  # So that this takes minutes on a CPU.
    cfg.num_train_steps = 40
    pairs = trainer.data.VisionPreference(
        source=yes_no_pairs(cfg.ref.eval_ds.path), max_pixels=cfg.ref.train_ds.max_pixels, batch_size=8
    )
    cfg.evals = {
        "eval": trainer.Evaluator(at_start=True),
        "yes_no": trainer.Evaluator(ds=pairs, at_start=True, losses={"pair": trainer.losses.DPO(reference_free=True)}),
    }
    return cfg
