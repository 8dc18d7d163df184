"""The sizes that are worked out from one trace are those that PyTorch gives at other sizes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import BoundCall, declare, parameters_of
from offramp_export.trace.formulas import Formulas
from offramp_export.trace.recorder import Recorder
from tests.export.cases.case import IMAGE
from tests.export.harness import options_for

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = {
    "convolution": nn.Conv2d(2, 3, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1)),
    "same padding": nn.Conv2d(2, 3, 3, padding="same"),
    "stack": nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.BatchNorm2d(2), nn.GELU()),
    "linear": lambda x: functional.linear(x.movedim(1, -1), torch.ones(5, 2)),
    "broadcast": lambda x: x[:1, :, :1] * x[..., :1] + torch.ones(2, 1, 1),
    "attention": lambda x: functional.scaled_dot_product_attention(x[:, :, 1:], x, x[..., :2]),
    "slice": lambda x: x[:, :, :12, 1::2],
    "reshape": lambda x: x.reshape(x.shape[0], -1, x.shape[2] * 2),
    "resize": lambda x: (
        functional.interpolate(x, size=((x.shape[2] * 1.5).int(), 4))
        if torch.jit.is_tracing()
        else x.new_zeros(len(x), 2, int(x.shape[2] * 1.5), 4)
    ),
    "selection by position": lambda x: x[:, :, torch.arange(x.shape[2]) % 3 == 0],
}


class ReadsSizes(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x)
        self.sizes = [int(size) for size in y.shape]
        return y


@pytest.mark.parametrize("name", LAYERS)
def test_a_formula_gives_the_size_of_a_layers_result(name):
    model, x = ReadsSizes(LAYERS[name]).eval(), torch.ones(2, 2, 9, 8)
    call = BoundCall.bind(parameters_of(model, "forward"), (x,), {})
    flat, recorder = FlatModel(model, "forward", call, 1, False), Recorder()
    signature = declare(call, options_for(IMAGE).dynamic_axes)
    with torch.no_grad(), recorder.watching(flat):
        torch.jit.trace(flat, x, check_trace=False)
    formulas = Formulas(signature, signature.sizes_of([x]))
    sizes = [formulas.of(read) for read in recorder.tape.reads[-len(model.sizes) :]]

    for shape in [(1, 2, 5, 6), (3, 2, 30, 17), (2, 2, 12, 41)]:
        other = torch.ones(shape)
        assert [size.at(signature.sizes_of([other])) for size in sizes] == list(model(other).shape)
