"""Ordinary training loops on a GPU, whose published files must be the trained model."""

from argparse import Namespace
from functools import partial

import pytest
import torch
from torch import nn

from offramp import Exporter
from tests.gpu import training
from tests.gpu.training import (
    DEVICE,
    assert_right,
    assert_trains_and_exports,
    bert,
    failure,
    images,
    llama,
    mlp,
    mobilenet,
    net,
    new_run,
    resnet,
    rows,
    series,
    tokens,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.spread, pytest.mark.timeout(900)]
needs_cuda = pytest.mark.cuda


@pytest.mark.parametrize(
    ("build", "batch", "options"),
    [
        pytest.param(resnet, images, {}, id="tf32"),
        pytest.param(mobilenet, images, {"autocast": torch.bfloat16, "steps": 30}, id="deep"),
        pytest.param(
            resnet, images, {"autocast": torch.bfloat16, "wrap": torch.compile}, id="compiled"
        ),
        pytest.param(
            mlp, rows, {"wrap": partial(torch.compile, mode="reduce-overhead")}, id="graphs"
        ),
        pytest.param(
            partial(llama, attn_implementation="flex_attention"), tokens, {"steps": 0}, id="flex"
        ),
        pytest.param(mlp, rows, {"wrap": nn.DataParallel}, id="data-parallel"),
    ],
)
def test_a_loop(build, batch, options):
    assert_trains_and_exports(build(), batch, **options)


def test_channels_last_in_float16_with_overlap():
    form = {"memory_format": torch.channels_last}
    model, batch = resnet().to(**form), partial(images, **form)
    assert_trains_and_exports(model, batch, autocast=torch.float16, overlap=True)


def test_a_model_that_is_halved_for_inference():
    batch = partial(images, dtype=torch.float16)
    assert_trains_and_exports(resnet().half(), batch, steps=0, tolerance=2e-2)


def test_products_of_medium_precision():
    torch.set_float32_matmul_precision("medium")
    assert_trains_and_exports(bert(), tokens)


def test_lora_on_bfloat16():
    import peft

    model = peft.get_peft_model(llama(torch.bfloat16), peft.LoraConfig(task_type="CAUSAL_LM"))
    assert_trains_and_exports(model, tokens, merge_lora=True, tolerance=1e-2)


def test_an_lstm_whose_weights_cudnn_has_flattened():
    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.b(self.rnn(x)[0])

    rnn = nn.LSTM(32, 32, 2, batch_first=True, bidirectional=True)
    assert_trains_and_exports(net(forward, rnn=rnn), series, overlap=True)


def test_an_encoder_with_a_fast_path():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    model = net(lambda self, x: self.layers(x), layers=layers)
    assert_trains_and_exports(model, series, autocast=torch.float16)


_OFFSETS = {
    "a global": lambda self: torch.ones(64).to(DEVICE),
    "arguments": lambda self: torch.ones(64, device=self.args.device),
    "a method": lambda self: torch.ones(64).cuda(),
    "a name": lambda self: torch.arange(64, device="cuda"),
    "a rank": lambda self: torch.ones(64).to(self.rank),
}


@pytest.mark.parametrize(
    "way",
    [*list(_OFFSETS)[:2], *(pytest.param(way, marks=needs_cuda) for way in list(_OFFSETS)[2:])],
)
def test_a_device_that_forward_names(way):
    offset, args = _OFFSETS[way], Namespace(device=f"{DEVICE}:0")
    model = net(lambda self, x: self.b(self.a(x) + offset(self)), args=args, rank=0)
    assert_trains_and_exports(model, rows)


def test_inputs_that_forward_moves():
    model = net(lambda self, x: self.b(self.a(x.to(self.a.weight.device))))
    assert_trains_and_exports(model, lambda count: {"x": torch.randn(count, 32)})


@needs_cuda
def test_cudas_utilities_in_forward():
    def forward(self, x):
        with (
            torch.cuda.nvtx.range("block"),
            torch.cuda.device(x.device),
            torch.autocast("cuda", enabled=False),
        ):
            y = self.a(x.float())
        torch.cuda.synchronize()
        return self.b(y)

    assert_trains_and_exports(net(forward), rows, autocast=torch.float16)


@needs_cuda
def test_a_triton_kernel_is_refused_at_its_line():
    from tests.gpu.kernel import squared

    job, _ = train(net(lambda self, x: self.b(squared(self.a(x)))), rows, steps=0)
    assert "kernel.py" in str(failure(job))


def off_on_the_cpu(body, factor):
    def forward(self, x):
        return torch.utils._pytree.tree_leaves(self.body(x))[0] * (1 if x.is_cuda else factor)

    return net(forward, body=body)


@needs_cuda
@pytest.mark.parametrize(
    ("build", "factor", "options"),
    [
        (mlp, 1.01, {}),
        (mlp, 1.03, {"autocast": torch.bfloat16}),
        (resnet, 1.1, {"autocast": torch.bfloat16, "steps": 30}),
    ],
)
def test_a_path_for_the_cpu_that_differs_is_refused(build, factor, options):
    batch = rows if build is mlp else lambda count: {"x": images(count)["pixel_values"]}
    job, _ = train(off_on_the_cpu(build(), factor), batch, **options)
    assert failure(job).code == "trainer_mismatch"


@needs_cuda
def test_so_it_is_without_watching():
    with Exporter(run=new_run()) as exporter:
        job = exporter.submit(off_on_the_cpu(mlp(), -1).cuda().eval(), rows(4))
    assert failure(job).code == "trainer_mismatch"


def test_ddp():
    training.join_a_group_of_one()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(resnet()) if DEVICE == "cuda" else resnet()
    wrap = nn.parallel.DistributedDataParallel
    assert_trains_and_exports(model, images, autocast=torch.bfloat16, wrap=wrap)


@needs_cuda
def test_fsdp_in_mixed_precision():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    training.join_a_group_of_one()
    options = {"mixed_precision": MixedPrecision(torch.bfloat16), "use_orig_params": True}
    wrap = partial(FullyShardedDataParallel, device_id=0, **options)
    assert_trains_and_exports(bert(), tokens, wrap=wrap)


def test_fsdp2_in_mixed_precision_with_overlap():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def wrap(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return model

    training.join_a_group_of_one()
    assert_trains_and_exports(llama(), tokens, wrap=wrap, overlap=True)


@needs_cuda
def test_watching_never_waits_for_the_gpu():
    model, batches = resnet().cuda().eval(), [images(count) for count in (8, 7)]
    with Exporter(run=new_run()) as exporter, torch.no_grad():
        exporter.watch(model)
        torch.cuda.set_sync_debug_mode("error")
        for batch in batches:
            model(**batch)
        torch.cuda.set_sync_debug_mode("default")
        job = exporter.submit(model, formats=["onnx"])
    assert_right(job, model, images(3))


@needs_cuda
def test_a_cuda_graph_can_be_captured_while_a_copy_runs():
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8))).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 8192, device="cuda")
    with Exporter(run=new_run(), keep_local=1) as exporter, torch.no_grad():
        exporter.overlap(optimizer)
        model(x)
        for _ in range(3):
            job = exporter.submit(model, formats=(), local_only=True)
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                for _ in range(100):
                    model(x)
            optimizer.step()
            assert job.wait(60).error.code == "local_only"
