import pytest
from transformers import Qwen3Config

from colo_plugin.cli.main import main
from colo_plugin.ops.collectives import Enter


@pytest.fixture
def check(tmp_path):
    Qwen3Config().save_pretrained(tmp_path)
    (tmp_path / "colo.yaml").write_text("num_processes: 2\ncolo:\n  tp_degree: 2\n")
    return lambda name="colo.yaml": main(["check", str(tmp_path), "--config", str(tmp_path / name)])


def test_check_passes_a_real_architecture_with_sharded_weights(check, capsys):
    assert check() == 0
    assert "exact" in (output := capsys.readouterr().out)
    assert "holds 50%" in output


def test_check_catches_a_missing_reduction(check, capsys, monkeypatch):
    monkeypatch.setattr(Enter, "backward", staticmethod(lambda ctx, grad: (grad, None)))
    assert check() == 1
    assert "WRONG" in capsys.readouterr().out


def test_check_names_a_missing_file(check, capsys):
    assert check("other.yaml") == 2
    assert "other.yaml is missing" in capsys.readouterr().err
