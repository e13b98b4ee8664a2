"""`colo_memory_v1.json` is the report of a real two-stage run. It stands for users' files, so never regenerate it."""

import argparse
import copy
import json
import re
from html.parser import HTMLParser
from itertools import groupby
from pathlib import Path

import pytest

from colo_plugin.cli import report, report_file, report_page
from colo_plugin.config import format_bytes
from colo_plugin.engine import statistics
from tests.training import Job, train

VERSION_1 = Path(__file__).with_name("colo_memory_v1.json")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += f"{data}\n"

    def shapes(self, tag, kind):
        return [attrs for name, attrs in self.tags if (name, attrs.get("class")) == (tag, kind)]


def run(*arguments):
    report.add_arguments(parser := argparse.ArgumentParser())
    return report.run(parser.parse_args(list(map(str, arguments))))


@pytest.fixture
def content():
    return json.loads(VERSION_1.read_text())


@pytest.fixture
def show(tmp_path, capsys):
    def show(content):
        (tmp_path / "colo_memory.json").write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
        assert run(tmp_path) == 0
        return capsys.readouterr().out, Page(tmp_path / "colo_report.html")

    return show


def test_a_version_1_report_keeps_opening_and_is_drawn_to_scale(content, show):
    summary, page = show(content)
    for rank in content["ranks"]:
        for size in (rank["peak_device_bytes"], rank["host_to_device_bytes"], *rank["device"].values()):
            assert format_bytes(size) in summary and format_bytes(size) in page.text
    rank, bar = content["ranks"][0], page.shapes("rect", "parameters")[0]
    scale = (float(page.shapes("line", "capacity")[0]["x1"]) - float(bar["x"])) / rank["capacity_bytes"]
    assert float(bar["width"]) == pytest.approx(rank["device"]["parameters"] * scale, abs=0.2)
    assert len(page.shapes("polygon", "other")) == 2  # a timeline for each stage
    assert not [tag for tag, attrs in page.tags if tag == "script" or {"src", "href"} & attrs.keys()]


def test_what_training_writes_today_opens(tmp_path, capsys):
    assert (report_file.REPORT_NAME, report_file.NEWEST_VERSION) == (statistics.REPORT_NAME, statistics.REPORT_VERSION)
    train(Job(args={"max_steps": 2}), 2, {"tp_degree": 2}, folder=tmp_path)
    assert run(tmp_path / "colo_memory.json", "--output", tmp_path / "page.html") == 0
    assert "tp 2 x pp 1 x dp 1 x cp 1, ep 1, ZeRO stage 0" in capsys.readouterr().out
    assert Page(tmp_path / "page.html").shapes("polygon", "parameters")
    timeline = json.loads((tmp_path / "colo_memory.json").read_text())["ranks"][0]["last_step"]["timeline"]
    phase, first_pass = next(groupby(timeline, lambda point: point["phase"]))
    assert (phase, len(list(first_pass))) == ("forward", 2), "the step's start, and the end of the pass"


def test_offloaded_activations_are_shown_and_not_taken_for_model_states(tmp_path, capsys):
    job = Job(args={"max_steps": 1, "gradient_checkpointing": True, "gradient_accumulation_steps": 1})
    train(job, 1, {"offload_activations": True, "device_memory": "1G"}, folder=tmp_path)
    assert run(tmp_path) == 0
    summary = capsys.readouterr().out
    (rank,) = json.loads((tmp_path / "colo_memory.json").read_text())["ranks"]
    assert f"Offloaded activations take up to {format_bytes(rank['offloaded_activation_bytes'])}" in summary
    assert "offloaded model states" not in summary
    assert sum(rank["device"].values()) >= rank["peak_device_bytes"], "recomputation peaks between two samples"


def test_a_timeline_starts_with_the_step_even_where_the_first_sample_is_later(content, show):
    assert all(rank["last_step"]["timeline"][0]["seconds"] > 0 for rank in content["ranks"])
    for area in show(content)[1].shapes("polygon", "parameters"):
        assert float(area["points"].split(",")[0]) == report_page.LEFT


@pytest.mark.parametrize("kind", ["cpu", "emulated"])
def test_an_estimate_is_not_compared_with_a_peak_that_counts_something_else(content, show, kind):
    for rank in content["ranks"]:
        rank |= {"device_kind": kind, "capacity_bytes": None, "device": content["ranks"][0]["device"]}
    content["predicted"] = {"peak_device_bytes": 1, "device": rank["device"] | {"other": 1}, "host_bytes": 0}
    estimates = show(content)[0].split("estimate\n")[1].split("offloaded")[0]
    assert re.findall(r"^(\w+) .* (\S+%)", estimates, re.M) == [(key, "0%") for key in report_file.CATEGORIES[:3]]


def test_the_experts_load_is_shown_for_a_job_with_cp_and_ep(content, show):
    content["layout"] |= {"pp_degree": 1, "cp_degree": 2, "ep_degree": 2, "offload_activations": True}
    for index, rank in enumerate(content["ranks"]):
        rank |= {"pp_rank": 0, "cp_rank": index, "ep_rank": index}
    content["experts"] = [
        {"name": "<b>used", "rows": [60, 30, 0, 10], "rows_by_rank": [90, 10]},
        {"name": "idle", "rows": [], "rows_by_rank": []},
    ]
    summary, page = show(content)
    assert "cp 2, ep 2" in summary and "offload_activations" in summary
    assert re.search(r"<b>used +100 +0: 1\.80x +0: 2\.40x +1 of 4", summary)
    assert "1 (0,0,0,1,1)" in page.text and "<b>used" in page.text
    assert [round(float(bar["height"]) * 60 / 80) for bar in page.shapes("rect", "load")] == [60, 30, 0, 10]


def test_an_estimate_is_compared_with_the_fullest_rank(content, show):
    top = content["ranks"][1]
    top["peak_device_bytes"] = 2_000_000
    content["predicted"] = {"peak_device_bytes": 2_500_000, "device": top["device"], "host_bytes": 0}
    summary, _ = show(content)
    assert re.search(r"device peak +2\.4 MiB +1\.9 MiB +\+25%", summary)


def test_names_stay_text(content, show):
    name = "</title><b>Zoë & [bold]co[/x] :smile: {rank}"
    content["model"] = content["layout"]["schedule"] = content["ranks"][0]["device_kind"] = name + "\x1b[2J\ud800"
    for point in content["ranks"][0]["last_step"]["timeline"]:
        point["phase"] = name
    summary, page = show(content)
    assert summary.startswith(name + r"\x1b[2J\ud800") and "\x1b" not in summary
    assert page.text.count(name) >= 4 and "b" not in dict(page.tags)


def test_a_run_with_no_finished_step_or_with_only_zeros_opens(content, show):
    zeros = re.sub(
        r'("(?:\w+_bytes|parameters|gradients|optimizer|other|seconds|compute|communication|idle)"): [\d.e-]+',
        r"\1: 0",
        json.dumps(content),
    )
    assert "Device peak: 0 B" in show(zeros.encode())[0]
    for rank in content["ranks"]:
        rank["last_step"] = {}
    assert "No step was finished" in show(content)[1].text


def test_of_many_ranks_the_fullest_are_shown_and_all_are_listed(content, show):
    content["layout"]["dp_degree"] = 32
    content["ranks"] = [content["ranks"][number // 32] | {"rank": number} for number in range(64)]
    content["ranks"][41]["peak_device_bytes"] *= 2
    summary, page = show(content)
    assert "on rank 41" in summary and "8 fullest of 64" in summary and "rank 41\n" in page.text
    assert all(f"\n{number} (" in page.text for number in range(64))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(content, show, encoding):
    text = json.dumps(content | {"note": "mine", "version": 1.0}, indent=4, sort_keys=True).replace("\n", "\r\n")
    assert show(text.encode(encoding))[0] == show(content)[0]


def test_missing_newer_and_damaged_files_are_named_with_the_cause(content, show, tmp_path):
    with pytest.raises(ValueError, match=r"colo_memory\.json does not exist.*output_dir"):
        run(tmp_path)
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        show({"version": 2})
    twice = content | {"ranks": content["ranks"][:1] * 2}
    for damaged in [b"", VERSION_1.read_bytes()[:500], b"\xff\x00\x80", b"[" * 10**5, [], {"version": "1"}, twice]:
        with pytest.raises(ValueError, match=r"colo_memory\.json is damaged"):
            show(damaged)
    for value in [None, -1, "12", True, float("nan"), float("inf"), 10**400, []]:
        broken = copy.deepcopy(content)
        broken["ranks"][1]["device"]["other"] = value
        with pytest.raises(ValueError, match=r"ranks\[1\]\.device\.other should be a number"):
            show(broken)
    assert not (tmp_path / "colo_report.html").exists()


def test_the_page_never_replaces_the_report_and_an_unwritable_place_is_explained(content, show, tmp_path):
    show(content)
    with pytest.raises(ValueError, match="overwrite"):
        run(tmp_path, "--output", tmp_path / "colo_memory.json")
    with pytest.raises(ValueError, match=r"cannot be written.*--output"):
        run(tmp_path, "--output", tmp_path / "no/such/page.html")
