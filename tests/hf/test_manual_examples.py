import os
import re
from pathlib import Path

import peft
import pytest
import transformers

import colo_plugin
from tests.hf.test_trl import JOB, make_rows, make_tokenizer
from tests.ranks import on_ranks
from tests.training import pad, token_rows

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


EXAMPLES = examples("docs/accelerate-and-trl.md")


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    def save():
        JOB.model().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)

    folder = tmp_path_factory.mktemp("model")
    on_ranks(1, save)
    return str(folder)


@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_the_example_runs_on_two_ranks(index, name, tmp_path):
    def run():
        os.chdir(tmp_path)
        os.environ["ACCELERATE_USE_CPU"] = "true"
        data = dict(rows=token_rows(24), collator=pad, texts=make_rows(False, 16), pairs=make_rows(True, 16))
        exec(EXAMPLES[index], {"name": name, **data})

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("page", "num_ranks"), [("README.md", 2), ("docs/pipeline.md", 4), ("docs/data.md", 1), ("docs/checkpoints.md", 2)]
)
def test_a_pages_fragments_run_inside_a_trainer_script(page, num_ranks, name, tmp_path):
    def run():
        os.chdir(tmp_path)
        os.environ["ACCELERATE_USE_CPU"] = "true"
        args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True)
        rows = token_rows(24, lengths=(8, 9))
        names = {key: getattr(transformers, key) for key in ("Trainer", "TrainingArguments", "AutoModelForCausalLM")}
        names |= dict(colo_plugin=colo_plugin, ColoPlugin=colo_plugin.ColoPlugin, tokenizer=make_tokenizer())
        names |= dict(name=name, model=JOB.model(), args=args, rows=rows)
        resumes = "checkpoints" in page
        if resumes:
            plugins = [colo_plugin.ColoPlugin(tp_degree=2)]
            names["trainer"] = transformers.Trainer(names["model"], args, train_dataset=rows, plugins=plugins)
            names["trainer"].train()
        exec("\n".join(examples(page)), names)
        return names["trainer"].state.global_step if resumes else names["trainer"].train().global_step

    lines = [f"w{3 + index} w4,w5 w{6 + index}" for index in range(40)]
    (tmp_path / "orders.csv").write_text("\n".join(["question,answer", *lines]))
    assert all(on_ranks(num_ranks, run))


def test_the_remaining_fragments_run(name, tmp_path):
    def run():
        os.chdir(tmp_path)
        base = transformers.AutoModelForCausalLM.from_pretrained(name)
        peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("DIR")
        names = {"ColoPlugin": colo_plugin.ColoPlugin}
        exec("\n".join(examples("docs/recipes.md")), names)
        return type(names["model"]).__name__, eval(examples("docs/memory.md")[0], names)._problems

    assert on_ranks(1, run) == [("LlamaForCausalLM", [])]
