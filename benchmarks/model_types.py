"""Runs `colo check` on every causal-LM type in transformers, and prints the table of docs/models.md.

    python -m benchmarks.model_types RESULTS.json [TYPE ...] [--layouts NAME ...]

Results are added to RESULTS.json as they come. With no types named, it goes on with those that are not there yet.
The table has a column for each layout in the file, and ep's is blank for a type with no experts.
"""

import argparse
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from colo_plugin.check.miniature import has_experts
from colo_plugin.check.parity import DEFAULT_LAYOUTS, check_config
from colo_plugin.check.verdict import Outcome, Verdict

MOST_SHARE = 0.8  # a rank that holds more of the weights than this does not count as sharded
# Some default configs leave out what every published one gives.
GAPS = dict(
    head_dim=16, num_key_value_heads=2, n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2, is_decoder=True,
    default_language="en_XX", indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=8,
    indexer_compress_ratio=2,
)  # fmt: skip
# Other default configs leave off the experts that some published ones have.
EXPERTS = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=96)


def text_part(config):
    return getattr(config, "text_config", None) or config


def fill(config, values):
    for part in (config, text_part(config)):
        for key, value in values.items():
            with suppress(Exception):  # a value that differs by layer raises an error when it is read
                if getattr(part, key) in (None, False):
                    setattr(part, key, value)
    return config


def fill_gaps(config):
    if hasattr(config, "conv_L_cache") and config.layer_types is None:
        config.layer_types = ["conv", "full_attention"] * (config.num_hidden_layers // 2)
    if vars(config).get("num_experts") == 1:
        config.num_experts, config.moe_topk = 4, 2
    return fill(config, GAPS)


def check_with_gaps_filled(config, layouts):
    verdicts = dict(check_config(config, layouts))
    if all(verdict.outcome == Outcome.NOT_BUILDABLE for verdict in verdicts.values()):
        given = config.to_dict()
        if fill_gaps(config).to_dict() != given:
            verdicts = dict(check_config(config, layouts))
    return verdicts


def check_type(name, layout_names):
    """A verdict for each layout, or None where it does not apply."""
    try:
        config = AutoConfig.for_model(name)
    except Exception:
        verdict = Verdict(Outcome.NOT_BUILDABLE, "It has no default config.")
        return {layout: None if layout == "ep" else verdict for layout in layout_names}
    layouts = {layout: DEFAULT_LAYOUTS[layout] for layout in layout_names}
    verdicts = dict.fromkeys(layouts)
    if "ep" in layouts and not has_experts(config):
        ep = {"ep": layouts.pop("ep")}
        filled = fill_gaps(AutoConfig.for_model(name))
        if hasattr(text_part(filled), "enable_moe_block"):
            fill(filled, EXPERTS)
        if has_experts(filled):
            verdicts.update(check_config(filled, ep))
    return verdicts | (check_with_gaps_filled(config, layouts) if layouts else {})


def label(layout, verdict):
    if verdict is None:
        return ""
    outcome, detail, share = verdict
    if outcome == Outcome.EXACT and share > MOST_SHARE and layout != "cp":  # cp splits tokens, and no weights
        return "exact, barely sharded"
    return "exact (gathered)" if outcome == Outcome.EXACT and "gathered" in detail else outcome


def reason(verdicts):
    reasons = {
        re.split(r" Use\b| Remove\b| The rows had", detail)[0]
        for outcome, detail, _ in filter(None, verdicts.values())
        if outcome in ("refused", "failed", "WRONG")
    }
    return " ".join(sorted(reasons)).replace("This model cannot be cut into pipeline stages. ", "")


def print_table(results):
    layouts = [layout for layout in DEFAULT_LAYOUTS if any(layout in verdicts for verdicts in results.values())]
    for layout in layouts:
        counts = Counter(label(layout, verdicts[layout]) for verdicts in results.values() if verdicts.get(layout))
        print(f"- {layout}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    rows = {}
    for name, verdicts in sorted(results.items()):
        cells = [label(layout, verdicts[layout]) if layout in verdicts else "not run" for layout in layouts]
        rows.setdefault((*cells, reason(verdicts)), []).append(name)
    print(f"\n| Types | {' | '.join(layouts)} | Reason |\n{'|---' * (len(layouts) + 2)}|")
    for cells, names in sorted(rows.items(), key=lambda row: -len(row[1])):
        print(f"| {', '.join(names)} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", help="run these, even if they have results")
    parser.add_argument("--layouts", nargs="*", choices=DEFAULT_LAYOUTS, default=list(DEFAULT_LAYOUTS))
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in args.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        known = results.get(name, {})
        if layouts := [layout for layout in args.layouts if args.types or layout not in known]:
            results[name] = known | check_type(name, layouts)
            args.results.write_text(json.dumps(results))
    print_table(results)


if __name__ == "__main__":
    main()
