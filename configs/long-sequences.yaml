# Tensor and sequence parallelism on eight GPUs with NVLink, for when the activations do not fit.
# For still longer sequences, use context parallelism: see long-context.yaml.
# The global batch is 2 x the per-device batch x the accumulation steps.
# Sized for Llama 3 8B on 8 x H100, with rows of 65,536 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1
num_processes: 8
colo:
  tp_degree: 4
  sequence_parallel: true  # also splits the activations outside attention and the MLP
  zero_stage: 1            # over the two data-parallel replicas
