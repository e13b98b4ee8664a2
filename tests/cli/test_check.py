import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from colo_plugin.cli.main import main
from colo_plugin.ops.mappings import CopyToTPRegion


@pytest.fixture
def check(tmp_path):
    Qwen3Config().save_pretrained(tmp_path)
    (tmp_path / "colo.yaml").write_text("num_processes: 2\ncolo:\n  tp_degree: 2\n")
    return lambda *flags, name="colo.yaml": main(["check", str(tmp_path), "--config", str(tmp_path / name), *flags])


def test_check_passes_a_real_architecture_with_sharded_weights(check, capsys):
    assert check() == 0
    assert "exact" in (output := capsys.readouterr().out)
    assert "holds 50%" in output
    assert output.splitlines()[0].endswith(" on CPU ranks.")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_check_takes_rounding_for_no_fault(check, capsys, dtype):
    assert check("--dtype", dtype) == 0
    assert f"in {dtype}" in (output := capsys.readouterr().out)
    assert "from float32's" in output


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_catches_a_missing_reduction(check, capsys, monkeypatch, dtype):
    monkeypatch.setattr(CopyToTPRegion, "backward", staticmethod(lambda ctx, grad: (grad, None)))
    assert check("--dtype", dtype) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.85), ("float16", 0.97)])
def test_check_catches_a_small_fault_that_only_16_bits_have(check, capsys, monkeypatch, dtype, share):
    forward = Qwen3MLP.forward

    def loses_some_gradient(self, hidden):
        output = forward(self, hidden)
        if output.requires_grad and output.dtype != torch.float32 and torch.distributed.is_initialized():
            output.register_hook(lambda grad: grad * share)
        return output

    monkeypatch.setattr(Qwen3MLP, "forward", loses_some_gradient)
    assert check("--dtype", dtype) == 1
    assert "WRONG" in capsys.readouterr().out


def test_check_loads_lazily_under_the_plugin_and_plainly_without(check, tmp_path, monkeypatch):
    load = Qwen3ForCausalLM.from_pretrained

    def recorded(*args, **kwargs):
        model = load(*args, **kwargs)
        with (tmp_path / "loads").open("a") as file:
            file.write("plain\n" if type(model.lm_head.weight) is torch.nn.Parameter else "lazy\n")
        return model

    monkeypatch.setattr(Qwen3ForCausalLM, "from_pretrained", recorded)
    assert check() == 0
    assert (tmp_path / "loads").read_text().split() == ["plain", "lazy", "lazy"]


def test_check_names_a_missing_file(check, capsys):
    assert check(name="other.yaml") == 2
    assert "other.yaml is missing" in capsys.readouterr().err
