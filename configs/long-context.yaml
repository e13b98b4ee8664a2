# Very long rows on eight GPUs with a fast link (NVLink). The GPUs split the tokens of each row between them.
# They share one batch, so the global batch is the per-device batch x the accumulation steps.
# `colo plan MODEL --config configs/long-context.yaml --gradient-checkpointing` says the longest row that fits,
# and the host memory that it takes.
# Sized for Llama 3 8B on 8 x H100, with rows of 1,048,576 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  cp_degree: 8               # ranks that split each row; more than the model has heads gain nothing in attention
  zero_stage: 3              # over the same eight ranks
  offload_activations: true  # each layer's input may wait in host memory; it needs --gradient_checkpointing
  placement: auto            # inputs and model data leave the GPU only as far as needed
