"""A `save_only_model` checkpoint resumes as it does on the stock Trainer."""

from dataclasses import replace

from tests.training import DECODER, Job, assert_same_updates, starting_weights, train

JOB = Job(config=DECODER | dict(num_hidden_layers=1))


def test_the_steps_and_the_data_go_on_with_a_fresh_optimizer(tmp_path):
    saving = replace(JOB, args=dict(save_strategy="steps", save_steps=1, save_only_model=True))
    train(saving, 1, {}, tmp_path)
    checkpoint = str(tmp_path / "checkpoint-1")
    _, want = train(JOB, resume=checkpoint)
    _, got = train(JOB, 2, dict(zero_stage=3), resume=checkpoint)
    assert_same_updates(starting_weights(JOB), got, want)
