# Full fine-tuning of a 70B model on four machines of eight 80 GiB GPUs. Check another model or length with `colo plan`.
#   sbatch configs/slurm.sh configs/70b.yaml recipes/finetune.py --model NAME --data FILE --output_dir DIR FLAGS
# Without Slurm, launch it on each machine as two-machines.yaml shows.
# Sized for Llama 3 70B on 32 x H100, with rows of 4,096 tokens:
#   --gradient_checkpointing --per_device_train_batch_size 1 --gradient_accumulation_steps 32
num_machines: 4
num_processes: 32
machine_rank: 0
main_process_ip: 127.0.0.1  # slurm.sh replaces it
main_process_port: 29500
colo:
  tp_degree: 8  # the GPUs of one machine
  pp_degree: 4  # one stage on each machine
  sequence_parallel: true
