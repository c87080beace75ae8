"""Compiles a training step, and takes the same steps in PyTorch."""

import numpy as np
import torch

import oarlock
from oarlock.in_process.scratch import load_contents


def compiled(model, *args, **options):
    return load_contents(oarlock.compile(model, *args, **options)._contents)


def pytorch_step(model, optimizer, *args, **kwargs):
    optimizer.zero_grad()
    output = model(*args, **kwargs)
    loss = output if torch.is_tensor(output) else output.loss
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_state(step, model, tolerance=1e-5):
    theirs = model.state_dict()
    ours = step.state_dict()
    assert ours
    for name, array in ours.items():
        np.testing.assert_allclose(
            array, theirs[name].numpy(), rtol=0, atol=tolerance, err_msg=name
        )
