"""Runs `colo check` on every causal-LM type in transformers, and prints the table of docs/models.md.

    python -m benchmarks.model_types RESULTS.json [TYPE ...]

Results are kept in RESULTS.json as they come. With no types named, it goes on with those that are not there yet.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from colo_plugin.check.parity import DEFAULT_LAYOUTS, check_config
from colo_plugin.check.verdict import Outcome, Verdict

MOST_SHARE = 0.8  # a rank that holds more of the weights than this does not count as sharded
# Some default configs leave out what every published one gives.
GAPS = dict(
    head_dim=16, num_key_value_heads=2, n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2, is_decoder=True,
    default_language="en_XX",
)  # fmt: skip


def fill_gaps(config):
    for key, value in GAPS.items():
        if getattr(config, key, value) in (None, False):
            setattr(config, key, value)
    return config


def check_type(name):
    try:
        config = AutoConfig.for_model(name)
    except Exception:
        return dict.fromkeys(DEFAULT_LAYOUTS, Verdict(Outcome.NOT_BUILDABLE, "It has no default config."))
    verdicts = dict(check_config(config, DEFAULT_LAYOUTS))
    if verdicts["tp"].outcome == Outcome.NOT_BUILDABLE:
        verdicts = dict(check_config(fill_gaps(config), DEFAULT_LAYOUTS))
    return verdicts


def label(outcome, detail, share):
    if outcome == Outcome.EXACT and share > MOST_SHARE:
        return "exact, barely sharded"
    return "exact (gathered)" if outcome == Outcome.EXACT and "gathered" in detail else outcome


def print_table(results):
    for layout in DEFAULT_LAYOUTS:
        counts = Counter(label(*verdicts[layout]) for verdicts in results.values())
        print(f"- {layout}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    rows = {}
    for name, verdicts in sorted(results.items()):
        reasons = {
            re.split(r" Use\b| The rows had", detail)[0]
            for outcome, detail, _ in verdicts.values()
            if outcome in ("refused", "failed", "WRONG")
        }
        reason = " ".join(sorted(reasons)).replace("This model cannot be cut into pipeline stages. ", "")
        rows.setdefault((*(label(*verdict) for verdict in verdicts.values()), reason), []).append(name)
    print(f"\n| Types | {' | '.join(DEFAULT_LAYOUTS)} | Reason |\n|---|---|---|---|---|")
    for cells, names in sorted(rows.items(), key=lambda row: -len(row[1])):
        print(f"| {', '.join(names)} | {' | '.join(cells)} |")


def main():
    path = Path(sys.argv[1])
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in sys.argv[2:] or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]:
        results[name] = check_type(name)
        path.write_text(json.dumps(results))
    print_table(results)


if __name__ == "__main__":
    main()
