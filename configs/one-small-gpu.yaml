# One GPU that cannot hold the whole of training. What does not fit waits in host memory.
# Full fine-tuning needs about 16 bytes a parameter on the two together, and LoRA a little over 2.
#   accelerate launch --config configs/one-small-gpu.yaml recipes/finetune.py --model NAME --data FILE \
#     --lora --gradient_checkpointing --per_device_train_batch_size 1 --gradient_accumulation_steps 8
num_processes: 1
colo:
  placement: auto         # keep on the GPU what fits; `cpu` keeps only what is in use
  # device_memory: 10GiB  # leave room for a desktop or another job
