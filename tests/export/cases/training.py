"""What training leaves in and around a model."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from tests.export.cases.case import Head, Stack, case, normal

PICTURES = normal((2, 3, 8, 8), (1, 3, 8, 8), (5, 3, 8, 8))


def trained(model, *shape):
    model(torch.randn(shape) * 2 + 1).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def convolutional():
    return Stack(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))


@case()
class ActivationCheckpointing(Head):
    def forward(self, x):
        return checkpoint(self.head, x.tanh(), use_reentrant=True)


@case()
def compiled_module_prefix():
    model = Stack(torch.compile(nn.Linear(6, 8), backend="eager"), nn.ReLU())
    return torch.compile(model, backend="eager")


@case()
def ema_averaged_model():
    live = Head()
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for _ in range(3):
        average.update_parameters(trained(live, 8, 6))
    return average


@case()
def training_mode_layers():
    return trained(Stack(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.4)), 16, 6)


@case(PICTURES)
def sync_batch_norm():
    return nn.SyncBatchNorm.convert_sync_batchnorm(trained(convolutional(), 8, 3, 8, 8))


@case(PICTURES)
def channels_last_weights():
    return convolutional().to(memory_format=torch.channels_last)


@case(PICTURES)
def lazy_module():
    layers = (nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))
    return trained(Stack(*layers), 4, 3, 8, 8)


@case()
def weight_norm_hook():
    return trained(Stack(nn.utils.weight_norm(nn.Linear(6, 3))), 8, 6)


@case()
def spectral_norm_parametrization():
    return trained(Stack(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))), 8, 6)


@case(
    lambda: [(torch.randint(200, shape),) for shape in ((2, 5), (1, 1), (3, 12))],
    {"x": {0: "batch", 1: "length"}},
)
def tied_weights():
    model = Stack(nn.Embedding(200, 16), nn.Tanh(), nn.Linear(16, 200, bias=False))
    model.layers[2].weight = model.layers[0].weight
    return model


class _Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / 2


halve = _Halve.apply


@case()
class CustomAutogradFunction(Head):
    def forward(self, x):
        return halve(self.head(x))


@case(refused="conversion_failed", formats=("pt2",))
def torchscript_child():
    return Stack(torch.jit.script(Head()), nn.Linear(4, 2))


@case()
def forward_hook():
    model = Head()
    model.register_forward_hook(lambda module, args, output: output.softmax(-1))
    return model


@case(refused="hard_coded_device", mentions="training.py")
class AsksCuda(Head):
    def forward(self, x):
        return self.head(x) * torch.cuda.get_device_capability()[0]


@case(normal((2, 5, 6), (3, 5, 6)))
class AttentionBackendChosen(Head):
    def forward(self, x):
        heads = self.head(x).unsqueeze(1)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
