"""The main recipe and the GPU benchmark, run as they are."""

import contextlib
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import one_gpu
from tests.cuda.gpus import on_gpus, require_gpus, show_gpus, watched
from tests.cuda.jobs import SHALLOW, GpuJob
from tests.ranks import RanksFailed, on_ranks
from tests.training import assert_same_updates, saved_weights

pytestmark = pytest.mark.cuda

FINETUNE = Path(__file__).parents[2] / "recipes" / "finetune.py"


@pytest.fixture
def tiny(tmp_path):
    folder = tmp_path / "tiny"
    vocabulary = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    job = GpuJob(config=SHALLOW | dict(vocab_size=len(vocabulary)))
    on_ranks(1, lambda: job.model().save_pretrained(folder))
    return folder


def finetune(flags, num_ranks, section):
    """What the first rank printed."""

    def script():
        sys.argv = [str(FINETUNE), *flags.split()]
        os.environ["COLO_PLUGIN_CONFIG"] = json.dumps(section)  # as `accelerate launch` hands it over
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(FINETUNE), run_name="__main__")
        return output.getvalue()

    return on_gpus(num_ranks, script)[0]


def load_without_the_plugin(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert AutoTokenizer.from_pretrained(folder).eos_token == "</s>"
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("num_ranks", "section"),
    [
        pytest.param(2, dict(tp_degree=2), id="tp"),
        pytest.param(2, dict(zero_stage=3), id="zero3"),
        pytest.param(1, dict(placement="cpu"), id="offloaded"),
    ],
)
def test_the_finetune_recipe_trains_saves_and_resumes(num_ranks, section, tiny, tmp_path):
    pytest.importorskip("datasets")
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps(dict(prompt=f"{n} and {n}?", answer="ab" * (n % 5 + 1))) for n in range(40)))
    flags = f"--model {tiny} --data {data} --eval_rows 3 --sample_tokens 2 --max_steps 4 --save_steps 2"
    whole = tmp_path / "whole"
    resumed = tmp_path / "resumed"

    printed = finetune(f"{flags} --output_dir {whole} --learning_rate 1e-2", num_ranks, section)
    before, after = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)\. ", printed).groups())
    assert after < 0.9 * before
    report = json.loads((whole / "colo_memory.json").read_text())
    assert [rank["device_kind"] for rank in report["ranks"]] == ["cuda"] * num_ranks
    assert section.items() <= report["layout"].items()

    # The checkpoint has its own learning rate, so a run that ignored it would learn nothing.
    resume = f"--resume_from_checkpoint {whole}/checkpoint-2 --learning_rate 0"
    finetune(f"{flags} --output_dir {resumed} {resume}", num_ranks, section)
    (got,) = on_ranks(1, load_without_the_plugin, resumed)
    assert_same_updates(saved_weights(tiny), got, saved_weights(whole), tolerance=1e-2)


def test_more_ranks_than_gpus_are_refused_with_the_number_of_gpus(tmp_path):
    def run():
        show_gpus(1)
        GpuJob().make_trainer(tmp_path, 2, dict(tp_degree=2)).train()

    with pytest.raises(RanksFailed) as failure:
        on_ranks(2, run)
    assert len(failure.value.errors) == 2
    for text in failure.value.errors.values():
        assert "2 ranks have only 1 GPU" in text


def test_the_one_gpu_benchmark_runs_at_a_small_size(monkeypatch, capsys):
    require_gpus(1)
    small = dict(vocab_size=512, hidden_size=72, intermediate_size=96, num_hidden_layers=2)
    monkeypatch.setattr(one_gpu, "SMOLLM2_135M", one_gpu.SMOLLM2_135M | small)
    monkeypatch.setattr(one_gpu, "train", watched(1, one_gpu.train))
    status = one_gpu.main(["--steps", "4", "--batch_size", "2", "--length", "16", "--learning_rate", "1e-2"])
    rows = re.findall(r"^\| (\w+) \| \S+ \| (\S+)x \| \S+ \| (\S+)x \| (\S+) \|", capsys.readouterr().out, re.MULTILINE)
    assert status == 0
    assert [row[0] for row in rows] == ["stock", "plugin", "cpu", "auto"]
    assert rows[0][1:3] == ("1.00", "1.00")
    assert [float(row[3]) > 0 for row in rows] == [False, False, True, False]
