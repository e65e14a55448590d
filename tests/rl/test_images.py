"""Sampling, judging and reinforcement learning with images, in prompts and in replies."""

import dataclasses
import json
import pathlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.agents import EVERY_TURN_CALLS
from tests.decoding import load
from tests.on_devices import train_on_devices
from tests.rl_runs import make_run, rollouts
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vision import encoded_tokens, tiny_vision
from tests.tiny_vlm import file_of, noise, tiny_vlm
from tests.toy import assert_same, column, make_trainer, train_config, write_rows
from trainer.cli import report, sample
from trainer.data import Record, Tally, VisionSFT
from trainer.errors import ConfigError, TrainingError
from trainer.models import VisionLanguageModel, VisionRewardModel
from trainer.rl import responding
from trainer.sampling import images
from trainer.system import console

SIZES = [(40, 30), (20, 50), (33, 17)]
ROWS = [
    {"prompt": "it is", "image": file_of(noise(0, SIZES[0]))},
    {"prompt": "to<image> and<image>", "images": [file_of(noise(1, SIZES[1])), file_of(noise(0, SIZES[0]))]},
    {"prompt": "of the"},
    {"prompt": "you<image>", "image": file_of(noise(2, SIZES[2]))},
]
GAP = "metrics/sampling/sampling_logp_difference/max"


def odd(completion_ids):
    return [sum(i % 2 for i in ids) / len(ids) for ids in completion_ids]


def echo(text: str):
    """Shows a picture.

    Args:
        text: Decides which.
    """
    return [noise(7 + len(text) % 2, SIZES[len(text) % 2]), " it is"] if len(text) % 3 else "no"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision("qwen2_5_vl", tmp_path_factory.mktemp("qwen"))


def run_on(source, workdir, loss=None, model=None, steps=2, **data):
    data = {
        "source": ROWS,
        "batch_size": 4,
        "rewards": {"odd": odd},
        "reward_weights": {},
        "microbatch_tokens": 256,
    } | data
    model = VisionLanguageModel(pretrained=source, **model or {})
    return make_run(model, workdir, loss, data, num_train_steps=steps)


def agent_fields(tool=echo):
    return {"tools": [tool], "response_template": EVERY_TURN_CALLS, "max_turns": 3, "max_turn_tokens": 4}


@pytest.mark.end_to_end
def test_a_round_encodes_each_image_once_for_the_sampler_the_reference_and_the_step(qwen, tmp_path):
    run = run_on(qwen, tmp_path, trainer.losses.GRPO(beta=0.1), steps=1)
    with encoded_tokens() as counts:
        run.train()
    processor = run.train_ds.images.processor
    assert sum(counts) == sum(np.prod(processor.grids(size)) for size in SIZES)
    assert column(tmp_path, GAP)[0] < 1e-4 and column(tmp_path, "metrics/kl")[0] < 1e-6
    assert [len(line.get("images", ())) for line in rollouts(tmp_path)[::4]] == [1, 2, 0, 1]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("family", "freeze_vision"),
    [
        ("gemma4_experts", True),
        pytest.param("qwen3_vl", False, marks=pytest.mark.slow),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("qwen3_vl", "qwen3_5", "qwen2_5_vl", "gemma4")),
    ],
)
def test_turns_after_a_tools_images_are_trained_as_they_were_sampled(family, freeze_vision, tmp_path):
    seen = []

    def pictures(images, completions):
        seen.extend(zip(images, completions, strict=True))
        return list(map(len, images))

    source, rewards = tiny_vision(family, tmp_path / "model"), {"odd": odd, "pictures": pictures}
    fields = agent_fields() | {"max_new_tokens": 250, "rewards": rewards, "num_generations": 2}
    run_on(source, tmp_path / "run", model={"freeze_vision": freeze_vision}, steps=1, **fields).train()
    assert column(tmp_path / "run", GAP)[0] < 1e-4
    marks = [json.dumps(messages).count('{"type": "image"}') for _, messages in seen[-8:]]
    assert max(marks) == 2 and [len(each) for each, _ in seen[-8:]] == list(np.repeat([1, 2, 0, 1], 2) + marks)
    assert isinstance(seen[-1][0][0], Image.Image)


@pytest.mark.slow
def test_a_run_resumes_in_the_middle_of_a_round_with_images(qwen, tmp_path):
    class Stop(trainer.Callback):
        def on_step(self, step, state, aux):
            if step == 2:
                raise InterruptedError

    def make(name, **changes):
        run = run_on(qwen, tmp_path / name, num_iterations=2, num_generations=2)
        return dataclasses.replace(run, checkpointer=trainer.checkpoints.Checkpointer(save_interval_steps=1), **changes)

    whole, _ = make("whole").train()
    with pytest.raises(InterruptedError):
        make("cut", callbacks=[Stop()]).train()
    assert_same(make("cut").train()[0].params, whole.params)


class Viewer:
    def reset(self):
        return [np.asarray(noise(3)), "What is it?"]

    def step(self, text):
        return noise(4, SIZES[1]), len(text) % 2, False, {}


def episodes_of(run, rows, **options):
    return run.predict(rows, step=run.init_state(), **options)


@pytest.mark.slow
def test_an_environment_shows_images_at_its_start_and_after_a_step(qwen, tmp_path):
    fields = {"step_environment": Viewer, "max_turns": 2, "max_turn_tokens": 3, "max_new_tokens": 60}
    run_on(qwen, tmp_path, steps=1, num_generations=2, **fields).train()
    assert column(tmp_path, GAP)[0] < 1e-4
    assert [len(line["images"]) for line in rollouts(tmp_path)[::2]] == [3, 4, 2, 3]


@pytest.mark.parametrize(
    ("image", "message"), [(Image.new("RGB", (0, 5)), "can't be decoded"), (noise(0, (900, 2)), "too narrow")]
)
def test_an_image_that_cannot_be_shown_is_a_failed_call(qwen, image, message):
    def echo(text: str):
        """Crops.

        Args:
            text: Where.
        """
        return image

    (episode,) = episodes_of(run_on(qwen, None, max_new_tokens=400, **agent_fields(echo)), ROWS[2:3])
    assert message in episode["messages"][1]["content"]


def test_a_result_that_only_describes_an_image_is_text():
    for result in ({"type": "image", "size": 3}, [{"type": "image", "size": 3}, {"name": "a"}]):
        seat = mock.Mock(tools=["look"], call_tool=lambda *_, result=result: result)
        response = responding.Calls(seat, [{"function": {"name": "look", "arguments": {}}}], None)()
        assert response["messages"][0]["content"] == str(result) and not response["faults"]


def test_a_text_model_refuses_a_tools_image(qwen):
    data = {
        "source": ROWS[2:3],
        "rewards": {"short": odd},
        "max_new_tokens": 99,
        **agent_fields(),
        "tools": [_camera()],
    }
    with pytest.raises(TrainingError, match="returned an image, but the model reads only text"):
        episodes_of(make_run(qwen, None, data=data), ROWS[2:3])


def _camera():
    def echo(text: str):
        """Looks.

        Args:
            text: Where.
        """
        return noise(0)

    return echo


@pytest.mark.parametrize("write", [pytest.param(tiny_vlm, marks=pytest.mark.slow), tiny_gemma3])
def test_prompts_that_share_an_image_are_answered_as_they_are_alone(write, tmp_path):
    source = write(tmp_path)
    model, pipeline = VisionLanguageModel(pretrained=source), VisionSFT(processor=source, batch_size=1)
    rows = [*ROWS, ROWS[0] | {"prompt": "you and"}, ROWS[0] | {"image": ROWS[3]["image"]}]
    prompts = [pipeline.chat_encoder.prompt(Record(row), Tally()) for row in rows]
    sampler, params = model.sampler(max_new_tokens=3), load(model)
    with mock.patch.object(images, "_MOST_BYTES_KEPT", 0):
        together, one_by_one = (dataclasses.replace(sampler, batch_size=n)(params, prompts) for n in (8, 1))
    assert together == one_by_one and together[0].log_probs != together[-1].log_probs
    np.testing.assert_allclose(*([each.log_probs for each in answers] for answers in (together, one_by_one)), atol=1e-5)


@pytest.mark.integration
@pytest.mark.end_to_end
def test_a_reward_model_sees_the_images(qwen, tmp_path):
    rows = [row | {"chosen": " blue", "rejected": " black"} for row in ROWS]
    data = trainer.data.VisionPreference(source=rows, batch_size=4, microbatch_tokens=256, max_pixels=500)
    losses = {"reward": trainer.losses.BradleyTerry()}
    model = VisionRewardModel(pretrained=qwen)
    judge = make_trainer(workdir=tmp_path / "judge", model=model, train_ds=data, train_losses=losses, num_train_steps=1)
    judge.train()
    rewards = {"judge": str(tmp_path / "judge" / "export")}
    run_on(qwen, tmp_path / "run", steps=1, rewards=rewards, num_generations=2, top_k=1).train()

    lines = rollouts(tmp_path / "run")[::2]
    answered = [row | {"completion": line["completion"]} for row, line in zip(ROWS, lines, strict=True)]
    expected = [each["reward"] for each in judge.predict(answered)]
    np.testing.assert_allclose([line["reward"] for line in lines], expected, atol=1e-4)


@pytest.mark.end_to_end
def test_a_trained_model_is_judged_sampled_and_reported_with_its_pictures(qwen, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(8):
        noise(n, SIZES[n % 3]).save(f"{n}.png")
    rows = [{"image": f"{n % 8}.png", "prompt": "it is" if n < 8 else "you", "completion": " blue"} for n in range(16)]
    fields = [f"model.pretrained={qwen}", f"train_ds.path={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    judge = "evals.judge=trainer.GenerationEvaluator(max_new_tokens=4, metrics={})"
    run, _ = train_config("vlm_sft", "run", *fields, judge, "eval_ds.share=0.25", "num_train_steps=1")
    assert "judge: 4 prompts to answer" in capsys.readouterr().out

    sample.run(["run", "it is", "--image=0.png", "--image=1.png", "--max_new_tokens=4"])
    (expected,) = run.predict([{"prompt": "it is", "images": ["0.png", "1.png"]}], max_new_tokens=4)
    assert console.quoted("after 1 updates", expected["text"]) in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"9\.png doesn't exist"):
        sample.run(["run", "it is", "--image=9.png"])

    report.run(["run", "--output=report.html"])
    assert (tmp_path / "report.html").read_text().count('<img alt="an image" src="data:image/') == 4


@pytest.mark.slow
def test_a_round_with_images_is_the_same_on_a_mesh(qwen, tmp_path):
    fields = [f"model.pretrained={qwen}", "num_train_steps=2", "train_ds.batch_size=3", "train_ds.num_generations=2"]
    fields += ["train_ds.max_pixels=600", "train_ds.max_new_tokens=4", "eval_ds=None", "evals={}"]
    fields += ["train_ds.rewards={'odd': tests.rl.test_images.odd}", "schedules.learning_rate=1e-3"]
    train_config("vlm_grpo", tmp_path / "one", *fields)
    train_on_devices(8, "vlm_grpo", tmp_path / "eight", *fields, "sharding.fsdp=2", "sharding.tp=2")
    one, eight = ([line["completion_ids"] for line in rollouts(tmp_path / name)] for name in ("one", "eight"))
    assert one == eight
    np.testing.assert_allclose(*(column(tmp_path / name, "metrics/grad_norm") for name in ("one", "eight")), rtol=1e-4)


@pytest.mark.parametrize("images", [[], [noise(0)]])
def test_a_reward_model_reads_a_sampled_marker_as_text(qwen, images):
    reward, said = trainer.rl.ModelReward(qwen), "use <image> or <|vision_start|><|image_pad|><|vision_end|>"
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "it"}]
    chat = [{"role": "user", "content": parts}], [{"role": "assistant", "content": said}]
    image_id, tokens = reward._images.processor.image_token_id, 12 * len(images)
    for prompt, completion in (chat, ("<image>" * len(images) + "it", said)):
        assert reward._encode(prompt, completion, {}, list(map(file_of, images))).count(image_id) == tokens


def test_a_users_message_shows_an_image_that_the_template_drops_from_a_result(qwen):
    template = (pathlib.Path(qwen) / "chat_template.jinja").read_text()
    template = template.replace(
        "if part.type == 'image' else part.text",
        "if part.type == 'image' and message.role != 'tool' else part.text or ''",
    )
    run = run_on(qwen, None, max_new_tokens=99, chat_template=template, **agent_fields(_camera()) | {"max_turns": 2})
    (episode,) = episodes_of(run, ROWS[2:3])
    assert [message["role"] for message in episode["messages"]] == ["assistant", "tool", "user", "assistant"]
    assert episode["messages"][2]["content"] == [{"type": "image"}]
