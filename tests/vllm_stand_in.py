"""Stands in for vLLM and its server, inside the test's own process. It is written from the calls in TRL's source.

It serves a plain copy of the model with the weights that it was sent, so a wrong tensor changes what is sampled.
"""

from types import SimpleNamespace

import peft
import torch
from trl.generation import vllm_generation

from tests.online_rl import load

received = []  # by this rank: one dict of tensors for each sync
count_lent = [lambda: 0]  # how many of the trainer's weights are whole at this moment
most_lent = []


class Served:
    def __init__(self, seed=0):
        with torch.random.fork_rng([]):
            self.model = load().eval()
        self.generator = torch.Generator().manual_seed(seed)

    def take(self, named_tensors):
        weights = {}
        for name, tensor in named_tensors:
            assert type(tensor) is torch.Tensor
            most_lent.append(count_lent[0]())
            weights[name] = tensor.cpu().clone()
        assert weights.keys() == dict(self.model.named_parameters()).keys()
        self.model.load_state_dict(weights, strict=False)  # a wrong shape still raises
        received.append(weights)

    @torch.no_grad()
    def sample(self, prompt, length):
        """The new tokens, and the log-probability of each."""
        tokens, logprobs = [], []
        for _ in range(length):
            scores = self.model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1)
            tokens.append(int(torch.multinomial(scores.exp(), 1, generator=self.generator)))
            logprobs.append(float(scores[tokens[-1]]))
        return tokens, logprobs


def ignore(*args, **kwargs):
    pass


class Client(Served):
    """`VLLMClient`, with its server."""

    serves_adapters = False
    latest = None
    base_url = "stand-in"
    _preserved = ()
    init_communicator = close_communicator = _check_weight_transfer = ignore
    reset_prefix_cache = reset_encoder_cache = unload_lora_adapter = ignore

    def __init__(self, **_):
        super().__init__()
        Client.latest = self

    def __setattr__(self, name, value):
        if not isinstance(value, str):  # TRL sets `model` to the adapter's name
            super().__setattr__(name, value)

    def get_world_size(self):
        return 1

    def get_server_info(self):
        return {
            "lora_config": {"max_lora_rank": 8, "max_loras": 2} if self.serves_adapters else None,
            "parallel_config": {"data_parallel_size": 1},
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False},
        }

    def update_named_params(self, metadata, named_params):
        self.take(named_params)
        assert [(name, shape) for name, _, shape in metadata] == [(k, list(v.shape)) for k, v in received[-1].items()]

    def load_lora_adapter(self, name, folder):
        with torch.random.fork_rng([]):
            self.model = peft.PeftModel.from_pretrained(load(), folder, torch_device="cpu").eval()
        received.append(peft.load_peft_weights(folder, device="cpu"))

    def generate(self, prompts, n, max_tokens, **_):
        samples = [self.sample(prompt, max_tokens) for prompt in prompts for _ in range(n)]
        return {
            "prompt_ids": prompts,
            "completion_ids": [tokens for tokens, _ in samples],
            "logprobs": [[[value] for value in logprobs] for _, logprobs in samples],
        }


class TransferEngine:
    """`NCCLTrainerWeightTransferEngine`: every rank reads the weights, and the one with index 0 sends them."""

    model_update_group = None

    def __init__(self, info, client, source):
        self.is_sender = info.rank == 0
        self.source = source

    @classmethod
    def trainer_init(cls, info, client, source):
        return cls(info, client, source)

    def send_weights(self):
        if self.is_sender:
            Client.latest.take(self.source())
        else:
            for _ in self.source():
                pass


class LLM(Served):
    """The engine of colocate mode."""

    reset_prefix_cache = ignore

    def __init__(self, seed, **_):
        super().__init__(seed)
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **_: self.take(weights_iterator))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=ignore)

    def generate(self, prompts, sampling_params, **_):
        outputs = []
        for prompt in (row["prompt_token_ids"] for row in prompts):
            tokens, values = self.sample(prompt, sampling_params.max_tokens)
            logprobs = [{t: SimpleNamespace(rank=1, logprob=v)} for t, v in zip(tokens, values, strict=True)]
            completion = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
            outputs.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[completion]))
        return outputs


def install(version, serves_adapters=False):
    """Call it in a forked rank, since nothing takes it back."""
    received.clear()
    most_lent.clear()
    Client.serves_adapters = serves_adapters
    vars(vllm_generation).update(
        is_vllm_available=lambda min_version="0": min_version <= version,
        ensure_master_addr_port=ignore,
        get_ip=ignore,
        VLLMClient=Client,
        LLM=LLM,
        SamplingParams=SimpleNamespace,
        NCCLTrainerWeightTransferEngine=TransferEngine,
        NCCLTrainerInitInfo=SimpleNamespace,
        HTTPVLLMWeightSyncClient=ignore,
        _TrainerWeightSource=lambda iterate, preserved: iterate,
    )
