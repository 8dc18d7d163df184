"""Small models and helpers that the client's tests share."""

import io

import onnxruntime
import psutil
import torch
from torch import nn

from offramp import JobState


def tiny(width=4, outputs=3):
    return nn.Sequential(nn.Linear(width, outputs))


def fill(model, value):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(value)
    return model


class Broken(nn.Module):
    """Its forward raises, with text that a page or a terminal might obey."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        if x.shape[1] == 4:
            raise ValueError("the user's own <b>mistake</b> \x1b[31m")
        return self.layer(x)


def succeeded(job):
    status = job.wait(200)
    assert status.state is JobState.SUCCEEDED, status.error
    return job


def run_onnx(job, **inputs):
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


def run_torchscript(job, *inputs):
    return torch.jit.load(io.BytesIO(job.read("model.pt")))(*inputs)


def uploaders(parent=None):
    children = psutil.Process(parent).children()
    return [
        c for c in children if c.status() != "zombie" and "offramp.upload.uploader" in c.cmdline()
    ]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
