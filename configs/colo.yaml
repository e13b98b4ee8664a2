# Tensor parallelism on two ranks: each holds half of every layer. They use two GPUs, or the CPU if there is no GPU.
#   accelerate launch --config configs/colo.yaml recipes/finetune.py
# With one GPU, use auto.yaml, or put --cpu before the script.
# Any key of accelerate's config file can be added beside `colo:`. docs/configuration.md lists all the settings.
# Sized for SmolLM2-135M on 2 x RTX 4090, with rows of 512 tokens:
#   --per_device_train_batch_size 8
num_processes: 2
colo:
  tp_degree: 2            # tensor parallelism: ranks that split each layer
  # pp_degree: 1          # pipeline stages; dp = num_processes / (tp x pp x cp)
  # cp_degree: 1          # context parallelism: ranks that split each sequence; see long-context.yaml
  # ep_degree: 1          # expert parallelism: ranks that divide the experts; see experts.yaml
  # zero_stage: 0         # over the dp x cp ranks: 1 shards optimizer state, 2 gradients too, 3 weights too
  # placement: auto       # CPU offload: cuda (none), cpu (all), or auto (what does not fit)
  # device_memory: 24GiB  # the most memory to use on each GPU
