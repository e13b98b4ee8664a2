"""Random reads and writes between steps, in random layouts. Each ends with stock's weights or a named refusal."""

import random

import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin, gathered
from tests.params.script_actions import BETWEEN_STEPS, REFUSABLE, WITH_GRADIENTS, Script, read_gradients
from tests.training import DECODER, VOCABULARY, Job

NUM_STEPS = 4


def draw_layout(draw, num_ranks):
    tp, pp = draw.choice([(tp, pp) for tp in (1, 2) for pp in (1, 2) if num_ranks % (tp * pp) == 0])
    layout = dict(tp_degree=tp, pp_degree=pp, placement=draw.choice([None, None, "cpu", "auto"]))
    layout["zero_stage"] = draw.choice([0, 1] if pp > 1 else [0, 1, 2, 3])
    if layout["placement"]:
        layout["device_memory"] = draw.choice([None, "1GiB"]) if layout["placement"] == "cpu" else "1GiB"
    if pp > 1:
        layout["schedule"] = draw.choice(["1f1b", "zero-bubble"])
    return layout


def run_script(seed, accelerator, num_replicas, device, log):
    """With no accelerator it is plain torch in one process. Returns the readings and the weights."""
    draw = random.Random(seed)
    config = dict(num_hidden_layers=2, num_key_value_heads=draw.choice([1, 2]), tie_word_embeddings=draw.random() < 0.5)
    model = Job(config=DECODER | config).model().to(device)
    held = dict(draw.sample(list(model.named_parameters()), 5)) | {"table": model.get_input_embeddings().weight}
    draw.choice(list(held.values())).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2)
    script = Script(model, optimizer, {name: value.shape for name, value in held.items()}, held, seed, log)
    draw.choice(BETWEEN_STEPS)(script)
    if accelerator:
        model, script.optimizer = accelerator.prepare(model, optimizer)

    def loss_of(ids):
        return model(input_ids=ids, labels=ids).loss / 2

    def act(kinds, count):
        for function in draw.choices(kinds, k=count):
            function(script)
            script.log.append(f"{function.__name__} {script.name} {len(script.readings)}")

    for _ in range(NUM_STEPS):
        microbatches = torch.randint(3, VOCABULARY, (2, num_replicas, 6), generator=script.generator).to(device)
        rows = slice(accelerator.process_index, accelerator.process_index + 1) if accelerator else slice(None)
        is_scheduled = draw.random() < 0.5
        for index, ids in enumerate(microbatches[:, rows]):
            if not accelerator:
                loss_of(ids).backward()
            elif is_scheduled:
                accelerator.pipeline_step(loss_of, [ids])
            else:
                with accelerator.accumulate(model):
                    accelerator.backward(2 * loss_of(ids))
            act(WITH_GRADIENTS, draw.randrange(2 + 2 * index))
        if draw.random() < 0.5:
            read_gradients(script)
        script.optimizer.step()
        act(BETWEEN_STEPS, draw.randrange(2))
        set_to_none = draw.random() < 0.8
        draw.choice([script.optimizer, model]).zero_grad(set_to_none=set_to_none)
        script.log.append(f"step, zero_grad({set_to_none})")
        if not set_to_none:
            script.kept.pop("gradients", None)
        act(BETWEEN_STEPS, 5)
    results = [outcome_of(script)]
    is_refused = False
    try:
        act(REFUSABLE, 1)
    except RuntimeError as error:
        assert accelerator and "colo_plugin.gathered" in str(error), error
        is_refused = True
    if accelerator and accelerator.colo.engine.mesh.world.any(is_refused, "a refusal"):
        return results
    return [*results, outcome_of(script)]


def outcome_of(script):
    with gathered(script.model):
        return script.readings.copy(), {key: value.clone() for key, value in script.model.state_dict().items()}


def check_seeds(seeds, num_ranks, on_cpu=True):
    for seed in seeds:
        layout = draw_layout(random.Random(seed), num_ranks)
        log = []
        try:
            accelerator = Accelerator(cpu=on_cpu, gradient_accumulation_steps=2, plugins=[ColoPlugin(**layout)])
            got = run_script(seed, accelerator, accelerator.num_processes, accelerator.device, log)
            want = run_script(seed, None, accelerator.num_processes, accelerator.device, [])
            torch.testing.assert_close(got, want[: len(got)], rtol=1e-3, atol=2e-5, check_device=False)
        except Exception as error:
            error.add_note(f"seed {seed}: {layout}: {log}")
            raise
