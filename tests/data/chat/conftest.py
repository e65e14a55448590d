import functools

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from tests.data.chat import templates
from trainer.data.tasks.preference import Preference
from trainer.data.tasks.sft import SFT


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    """A folder with a tokenizer that adds BOS and pads with EOS. Each byte is a token, except that "xy" is one."""
    import transformers

    symbols = ["<s>", "</s>", "<image>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "xy"]
    backend = tokenizers.Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [("x", "y")]))
    backend.add_special_tokens(symbols[:3])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", model_max_length=8
    )
    tokenizer.chat_template = templates.PLAIN
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def preference(tiny_tokenizer):
    return functools.partial(Preference, batch_size=1, tokenizer=tiny_tokenizer)


@pytest.fixture(scope="session")
def sft(tiny_tokenizer):
    return functools.partial(SFT, batch_size=1, tokenizer=tiny_tokenizer)
