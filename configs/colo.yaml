# Two ranks that each hold half of every layer. They use two GPUs, or the CPU on a machine with none.
#   accelerate launch --config configs/colo.yaml recipes/finetune.py
# With one GPU, use auto.yaml, or put --cpu before the script.
# Any key of accelerate's own file may stand next to the `colo:` section.
# Sized for SmolLM2-135M on 2 x RTX 4090, with rows of 512 tokens:
#   --per_device_train_batch_size 8
num_processes: 2
colo:
  tp_degree: 2            # ranks that split each layer
  # pp_degree: 1          # pipeline stages; the ranks left over are data parallel
  # cp_degree: 1          # ranks that split each row's tokens; see long-context.yaml
  # ep_degree: 1          # ranks that share out a mixture's experts; see experts.yaml
  # zero_stage: 0         # over the dp x cp ranks: 1 shards optimizer state, 2 gradients too, 3 weights too
  # placement: auto       # cuda, cpu or auto: where model data waits between uses
  # device_memory: 24GiB  # the most to use of each device
