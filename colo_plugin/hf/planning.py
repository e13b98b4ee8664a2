

def plan_for_loop(job, settings, model):
    return settings


def plan_for_trainer(trainer, settings):
    return settings


def recomputes(model, args=None):
    return any(getattr(args, n, False) for n in ("activation_checkpointing", "gradient_checkpointing"))
