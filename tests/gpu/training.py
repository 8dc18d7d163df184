"""Small models, a training loop, and a judge: the live model in float32, on a new batch."""

import copy
import os
import secrets
import warnings

import onnxruntime
import torch
import transformers
from torch import distributed, nn
from torch.utils._pytree import tree_leaves

from offramp import Exporter, JobState

DEVICE = os.environ.get("DEVICE") or "cuda"
"""With `cpu`, the tests are rehearsed without a GPU."""

_SIZES = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def begin():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)


def new_run():
    return f"gpu-{secrets.token_hex(4)}"


def net(forward, **attributes):
    """Two linear layers, `a` and `b`, from 32 to 64 to 8 features."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in ({"a": nn.Linear(32, 64), "b": nn.Linear(64, 8)} | attributes).items():
        setattr(model, name, value)
    return model


def mlp():
    return net(lambda self, x: self.b(self.a(x).relu()))


def llama(dtype=torch.float32, **options):
    config = transformers.LlamaConfig(num_key_value_heads=2, use_cache=False, **_SIZES)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**_SIZES))


def resnet():
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[32, 64, 128, 256], layer_type="basic", num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


def mobilenet():
    config = transformers.MobileNetV2Config(initializer_range=0.2, num_labels=10)
    return transformers.MobileNetV2ForImageClassification(config)


def images(count, **form):
    return {"pixel_values": torch.randn(count, 3, 64, 64).to(DEVICE, **form)}


def rows(count):
    return {"x": torch.randn(count, 32, device=DEVICE)}


def series(count):
    return {"x": torch.randn(count, 4 + count, 32, device=DEVICE)}


def tokens(count):
    ids = torch.randint(3, 500, (count, 10 + count), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def join_a_group_of_one():
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)


def train(model, batch, *, autocast=None, wrap=None, steps=3, overlap=False, **options):
    """Two epochs. Returns the last job, and a plain model with the weights that it was given."""
    plain = copy.deepcopy(model).to(DEVICE)
    live = wrap(model.to(DEVICE)) if wrap else model.to(DEVICE)
    optimizer = torch.optim.AdamW(
        [p for p in live.parameters() if p.requires_grad], 1e-4, fused=True
    )
    scaler = torch.amp.GradScaler(DEVICE, enabled=autocast is torch.float16)
    precision = torch.autocast(DEVICE, autocast, enabled=autocast is not None)
    with Exporter(run=new_run()) as exporter:
        exporter.watch(live)
        if overlap:
            exporter.overlap(optimizer)
        for epoch in range(2):
            for _ in range(steps):
                optimizer.zero_grad()
                with precision:
                    output = tree_leaves(live.train()(**batch(8)))[0]
                scaler.scale((output.float() - 1).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
            with torch.no_grad(), precision:
                for count in (8, 8, 5):
                    live.eval()(**batch(count))
            job = exporter.submit(live, step=epoch, formats=["onnx"], **options)
    plain.load_state_dict(whole_weights(live))
    return job, plain


def whole_weights(model):
    return {
        key.replace("_orig_mod.", "").removeprefix("module."): getattr(
            tensor, "full_tensor", tensor.detach
        )()
        for key, tensor in model.state_dict().items()
    }


def assert_trains_and_exports(model, batch, *, tolerance=2e-3, **options):
    assert_right(*train(model, batch, **options), batch(3), tolerance)


def assert_right(job, model, inputs, tolerance=2e-3):
    status = job.wait(300)
    assert status.state is JobState.SUCCEEDED, status.error
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    dtypes = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}
    feed = {
        each.name: inputs[each.name].to("cpu", dtypes.get(each.type)).numpy()
        for each in session.get_inputs()
    }
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    wide = {
        name: each.float() if each.is_floating_point() else each for name, each in inputs.items()
    }
    with torch.no_grad():
        expected = tree_leaves(model.float().eval()(**wide))[0].cpu()
    error = (torch.from_numpy(session.run(None, feed)[0]) - expected).norm() / expected.norm()
    assert error < tolerance, error


def failure(job):
    status = job.wait(300)
    assert status.state is JobState.FAILED, status
    return status.error
