# Uses every GPU of this machine. The planner chooses the parallelism for your model and batch, and logs its choice.
#   accelerate launch --config configs/auto.yaml recipes/finetune.py --model NAME --data FILE
# Sized for Llama 3 8B on 8 x H100, with rows of 4,096 tokens:
#   --per_device_train_batch_size 1 --gradient_accumulation_steps 2
colo: {}
