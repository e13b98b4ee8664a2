"""A byte-level tokenizer, whose tokens can be read off the text, and a way to load a few rows."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from colo_plugin.data import DataArguments, load_supervised


@pytest.fixture
def make_tokenizer():
    def make(start=False, **options):
        vocabulary = ["</s>", "<s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
        core.add_special_tokens(vocabulary[:3])
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        if start:
            core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options)

    return make


@pytest.fixture
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """Load rows, text or bytes. The file is its own held-out set, so that training keeps every row."""

    def run(content, name="data.jsonl", loader=load_supervised, tokenizer=tokenizer, **flags):
        path = tmp_path / name
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return loader(DataArguments(**{"data": str(path), "eval_data": str(path), **flags}), tokenizer)

    return run


@pytest.fixture
def shown(load):
    """Each row's text, with its trained parts in double brackets."""

    def run(*args, **flags):
        blocks = ("\n" + load(*args, **flags).preview(10_000)).split("\n--- row ")[1:]
        return [block.partition("\n")[2] for block in blocks]

    return run
