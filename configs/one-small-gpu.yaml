# CPU offload on one GPU that is too small for the weights, gradients and optimizer state.
# Full fine-tuning needs about 18 bytes of host memory per parameter, and LoRA a little over 2.
#   accelerate launch --config configs/one-small-gpu.yaml recipes/finetune.py --model NAME --data FILE FLAGS
# Sized for Llama 3 8B on 1 x RTX 4090, with rows of 1,024 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 2 --gradient_accumulation_steps 8
# Sized for Llama 3 8B on 1 x RTX 4090, with rows of 1,024 tokens:
#   --lora --gradient_checkpointing --per_device_train_batch_size 1 --gradient_accumulation_steps 8
num_processes: 1
colo:
  placement: auto         # offloads what does not fit; `cpu` offloads all but the layers in use
  # device_memory: 10GiB  # leaves room for a desktop or another job
