"""`train.py FOLDER STACK...`: exports a tiny model as each stack trains it, through a real server.

It leaves `FOLDER/STACK.pt` with the job's id, and what the same weights give in plain PyTorch.
"""

import copy
import os
import sys
import types
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn

from offramp import CaptureError, Exporter
from offramp.transformers import ExportCallback

FOLDER = Path(sys.argv[1])
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
AXES = {"input_ids": {0: "batch", 1: "length"}}
torch.manual_seed(0)
EXAMPLE, OTHER = torch.randint(96, (2, 6)), torch.randint(96, (3, 11))


def language_model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def finish(name, model, plain, *, runs=True, later=False, **options):
    with Exporter(run=f"{FOLDER.name}-{name}") as exporter, torch.no_grad():
        if runs:
            exporter.watch(model)
            model.eval()
            model(input_ids=EXAMPLE)
        options |= {"dynamic_axes": AXES, "formats": ["onnx", *["huggingface"] * (name == "nf4")]}
        options.setdefault("require_proof", None if runs else False)
        example = None if runs else {"input_ids": EXAMPLE}
        jobs = [exporter.submit(model, (), example, step=0, **options)]
        expected = plain.eval()(input_ids=OTHER).logits
        if later:
            exporter.close()
            for weight in filter(lambda each: each.requires_grad, model.parameters()):
                weight += 0.01
            model(input_ids=EXAMPLE)
            jobs.append(exporter.submit(model, step=1, **options))
    report(name, jobs, expected)


def report(name, jobs, expected):
    if int(os.getenv("RANK", "0")) == 0:
        torch.save(([job.id for job in jobs], OTHER, expected.detach()), FOLDER / f"{name}.pt")


def qlora(name, merge_lora=False, dtype=torch.float32, repacks=False, **quantization):
    plain = language_model()
    plain.to(dtype).save_pretrained(FOLDER / name)
    config = transformers.BitsAndBytesConfig(**quantization)
    model = type(plain).from_pretrained(FOLDER / name, quantization_config=config, device_map="cpu")
    plain = type(plain).from_pretrained(FOLDER / name, dtype=torch.float32)
    for path, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            state = getattr(layer, "state", None)
            layer.support_avx512bf16_for_cpu = False  # As on a GPU.
            if repacks:  # Repacking rounds the scales.
                packing = layer.weight.quant_state
                packing.absmax = packing.absmax.bfloat16().float()
            weight = peft.utils.integrations.dequantize_bnb_weight(layer.weight, state)
            plain.get_submodule(path).weight.data = weight.float()
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, plain = peft.get_peft_model(model, lora), peft.get_peft_model(plain, copy.copy(lora))
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(model))
    if repacks:
        model.apply(repack)
        own = dict(model.named_parameters())
        with Exporter(run=name) as exporter, pytest.raises(CaptureError, match="has repacked"):
            exporter.submit(model, (), {"input_ids": EXAMPLE}, step=0, state_dict=own)
    runs = not repacks or bnb.functional.has_avx512bf16()
    before = [each.data_ptr() for each in model.parameters()]
    finish(name, model, plain, runs=runs, later=runs, merge_lora=merge_lora)
    assert not repacks or before == [each.data_ptr() for each in model.parameters()]


def repack(layer):
    """What a layer does at its first call in eval mode, where the CPU has AVX512-BF16."""
    if isinstance(layer, bnb.nn.Linear4bit):
        weight, convert = layer.weight, bnb.functional._convert_weight_packed_for_cpu
        weight.data, _ = convert(weight.data, weight.quant_state)


def nf4(name):
    nested = {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    qlora(name, dtype=torch.bfloat16, load_in_4bit=True, bnb_4bit_quant_type="nf4", **nested)


def fp4_merged(name):
    qlora(name, merge_lora=True, load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)


def repacked(name):
    qlora(name, repacks=True, load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)


def int8(name):
    qlora(name, load_in_8bit=True)


def float8(name):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain, config = language_model(), Float8LinearConfig(emulate=True)
    wrapping = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    model = copy.deepcopy(plain)
    convert_to_float8_training(model.model.layers[0].mlp, config=config)
    convert_to_float8_training(model.model.layers[0].self_attn, config=wrapping)
    finish(name, model, plain, require_proof=False)  # Its rounding leaves nothing to compare.


def hub_kernel(name):
    import kernels

    class Norm(nn.Module):
        def forward(self, hidden_states):
            return torch.ops.a_built_kernel.rms_norm(hidden_states, self.weight)

    class Rotary(nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return torch.ops.a_built_kernel.rotate(q, k, cos, sin)

    class Repository:
        def __init__(self, layer):
            self.layer_name, self.load = layer.__name__, lambda **_: layer

    plain = language_model()
    model = copy.deepcopy(plain)
    layers = {"RMSNorm": {"cpu": Repository(Norm)}, "rotary_pos_emb": {"cpu": Repository(Rotary)}}
    with kernels.use_kernel_mapping(layers, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    assert model.model.norm.forward.__func__ is Norm.forward
    model.config._attn_implementation = "kernels-community/flash-attn3"
    finish(name, model, plain, runs=False)


def liger(name, kind, *, is_built_after, **settings):
    from liger_kernel.transformers import monkey_patch

    plain = language_model(kind, **settings)
    model, outputs = copy.deepcopy(plain), plain(input_ids=OTHER)
    patch = monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN[kind]
    if is_built_after:
        patch()
        model = language_model(kind, **settings)
        model.load_state_dict(plain.state_dict())
    else:
        patch(model=model)
    before = types.SimpleNamespace(eval=lambda: lambda input_ids: outputs)  # It is patched too now.
    finish(name, model, before, runs=False)


def liger_instance(name):
    liger(name, "qwen2", is_built_after=False)


def liger_gemma(name):
    liger(name, "gemma", is_built_after=True)


def liger_phi3(name):
    liger(name, "phi3", is_built_after=True, eos_token_id=1)


def liger_experts(name):
    liger(name, "mixtral", is_built_after=True, num_local_experts=4)


def tensor_parallel(name):
    plain = language_model()
    plain.save_pretrained(own := FOLDER / f"{name}-{os.environ['RANK']}")
    split = transformers.distributed.DistributedConfig(tp_size=2)
    model = type(plain).from_pretrained(own, distributed_config=split)
    assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (64, 64)
    finish(name, model, plain)


def zero3(name):
    import deepspeed

    plain = language_model()
    plain.register_parameter("too_small_to_share", nn.Parameter(torch.randn(1)))
    model, zero = copy.deepcopy(plain).train(), {"stage": 3, "param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(input_ids=EXAMPLE, labels=EXAMPLE).loss)
    engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        plain.load_state_dict(model.state_dict())
    finish(name, engine, plain)


def zero3_callback(name):
    """`Trainer` uses DeepSpeed only on an accelerator, so its calls of the hooks are made here."""
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
    plain = language_model()
    plain.save_pretrained(own := FOLDER / name)
    torch.distributed.barrier()
    _in_force = transformers.integrations.HfDeepSpeedConfig(config)
    model = type(plain).from_pretrained(own).train()
    assert not model.lm_head.weight.numel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    options = {"dynamic_axes": AXES, "formats": ["onnx"], "raise_on_error": True}
    callback = ExportCallback(run=f"{FOLDER.name}-{name}", monitor="eval_loss", **options)
    arguments = types.SimpleNamespace(label_names=["labels"], load_best_model_at_end=False)
    state = transformers.TrainerState(epoch=0)
    callback.on_train_begin(arguments, state, None, model=model)
    for _ in range(2):
        callback.on_step_begin(arguments, state, None)
        model.train()
        engine.backward(engine(input_ids=EXAMPLE, labels=EXAMPLE).loss)
        engine.step()
        state.global_step = state.epoch = state.epoch + 1
        callback.on_step_end(arguments, state, None)
        with torch.no_grad():
            model.eval()
            loss = engine(input_ids=EXAMPLE, labels=EXAMPLE).loss
        callback.on_evaluate(arguments, state, None, metrics={"eval_loss": float(loss)})
    callback.on_train_end(arguments, state, None)
    with torch.no_grad():
        report(name, callback.jobs[::-1], engine(input_ids=OTHER).logits)


for stack in sys.argv[2:]:
    globals()[stack](stack)
