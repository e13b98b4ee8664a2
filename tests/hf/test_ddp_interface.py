"""A prepared model has the interface of stock accelerate's DDP wrapper."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs, extract_model_from_parallel

from colo_plugin import ColoPlugin
from tests.ranks import on_ranks
from tests.training import Job, pad, token_rows

JOB = Job()


def test_a_prepared_model_acts_as_ddp_or_refuses():
    def run():
        accelerator, plain = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=0)]), JOB.model()
        keys = list(plain.state_dict())
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
        assert model.module is plain is accelerator.unwrap_model(model)
        assert extract_model_from_parallel(model, recursive=True) is plain
        assert list(model.state_dict()) == keys
        assert isinstance(model, type(plain))
        assert type(type(model)(model.config)) is type(plain)
        assert not model.eval().module.training

        batch = pad(token_rows(2, seed=accelerator.process_index))
        for no_sync in (model.no_sync(), accelerator.no_sync(model)):
            with no_sync:
                accelerator.backward(model(**batch).loss)
        assert accelerator.colo.engine.gradients.touched is None
        with accelerator.join_uneven_inputs([model]):
            accelerator.backward(model(**batch).loss)
        optimizer.step()

        with pytest.raises(ValueError, match="communication hooks"):
            model.register_comm_hook(None, print)
        with pytest.raises(ValueError, match="even_batches"), accelerator.join_uneven_inputs([model], False):
            pass
        with pytest.raises(ValueError, match="LocalSGD"), LocalSGD(accelerator, model, local_sgd_steps=2):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
        handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
        with pytest.raises(ValueError, match="comm_hook"):
            Accelerator(cpu=True, kwargs_handlers=[handler], plugins=[ColoPlugin(zero_stage=0)]).prepare(JOB.model())
        return plain.state_dict()

    torch.testing.assert_close(*on_ranks(2, run))
