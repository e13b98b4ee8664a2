# Context parallelism (Ulysses) for very long sequences, on eight GPUs with NVLink. The GPUs split each sequence.
# They share one batch, so the global batch is the per-device batch x the accumulation steps.
# `colo plan MODEL --config configs/long-context.yaml --gradient-checkpointing` gives the longest sequence that fits,
# and the host memory that it takes.
# Sized for Llama 3 8B on 8 x H100, with rows of 1,048,576 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  cp_degree: 8               # ranks that split each sequence; attention can use at most one for each head
  zero_stage: 3              # over the same eight ranks
  offload_activations: true  # offloads each layer's input to host memory; needs --gradient_checkpointing
  placement: auto            # offloads activations and weights only when they do not fit
