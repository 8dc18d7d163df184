"""Real GPU libraries in the trainer, and a worker that has none of them."""

import json
import os
import secrets
import sys
from importlib.util import find_spec
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers

from offramp import Client, JobState
from tests.client.integrations import launch

PACKAGES = launch.ROOT / ".tools" / "stacks" / "site-packages"
RUNS_REPACKED = torch.cpu._is_avx512_bf16_supported()
ALONE = {
    "nf4": ("trainer", "bitsandbytes.Linear4bit"),
    "fp4_merged": ("trainer", "peft.Linear4bit"),
    "repacked": ("trainer" if RUNS_REPACKED else "rebuild", "bitsandbytes.Linear4bit"),
    "int8": ("trainer", "bitsandbytes.Linear8bitLt"),
    "float8": ("rebuild", "torchao.Float8Linear"),
    "hub_kernel": ("rebuild", "a hub kernel for LlamaRMSNorm"),
    "liger_instance": ("rebuild", "Liger's forward for Qwen2MLP"),
    "liger_gemma": ("rebuild", "liger_kernel.LigerGEGLUMLP"),
    "liger_phi3": ("rebuild", "liger_kernel.LigerPhi3SwiGLUMLP"),
    "liger_experts": ("rebuild", "liger_kernel.LigerExperts"),
}
SHARDED = {
    "tensor_parallel": ("trainer", "Transformers' tensor parallelism"),
    "zero3": ("trainer", None),
    "zero3_callback": ("trainer", None),
}


@pytest.fixture(scope="module")
def trained(server, tmp_path_factory):
    if not PACKAGES.exists():
        (pytest.fail if os.getenv("CI") else pytest.skip)("Run `make test-systems`.")
    assert not any(map(find_spec, ["bitsandbytes", "deepspeed", "liger_kernel", "torchao"]))
    folder = tmp_path_factory.mktemp(f"stacks-{secrets.token_hex(3)}")
    script = [Path(__file__).with_name("train.py"), folder]
    env = {"PYTHONPATH": str(PACKAGES), "PATH": f"{os.environ['PATH']}:{PACKAGES}/bin"}
    env |= {"TORCH_EXTENSIONS_DIR": str(PACKAGES.parent / "built"), "HF_HUB_OFFLINE": "1"}
    launch.run([sys.executable, *script, *ALONE], server, folder, env=env)
    launch.run([*launch.torchrun(2), *script, *SHARDED], server, folder, env=env)
    client = Client(server.address, token=server.token)

    def load(name):
        ids, tokens, expected = torch.load(folder / f"{name}.pt")
        return list(map(client.job, ids)), tokens, expected

    return load


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ALONE | SHARDED)
def test_the_file_matches_the_same_weights_in_plain_pytorch(trained, name):
    (job, *_), tokens, expected = trained(name)
    status, (proof, replaced) = job.wait(400), (ALONE | SHARDED)[name]
    assert (status.state, status.proof) == (JobState.SUCCEEDED, proof), status.error

    manifest = json.loads(job.read("manifest.json"))
    assert replaced in (manifest["replaced"] or [None])
    assert not {"bitsandbytes", "deepspeed", "liger_kernel"} & manifest["trainer_versions"].keys()
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    (logits,) = session.run(None, {"input_ids": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_after_the_first_snapshot_only_the_adapters_are_sent(trained, name):
    later = trained(name)[0][1]
    status, weights = later.wait(400), later.state_dict()
    adapters = sum(tensor.nbytes for key, tensor in weights.items() if "lora_" in key)
    samples, description, lineage = 2 * 6 * 96 * 4, 1500, 150

    assert (status.state, status.proof) == (JobState.SUCCEEDED, "trainer")
    assert status.uploaded_bytes < adapters + samples + description + lineage
    assert any(key.endswith(("absmax", "SCB")) for key in weights)  # Training can resume.


@pytest.mark.timeout(900)
def test_a_qlora_adapter_is_merged_into_the_base_that_it_was_trained_on(trained, tmp_path):
    (job, _), tokens, expected = trained("nf4")
    assert job.wait(400).error is None
    folder = job.download(tmp_path) / "huggingface"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.dtype == torch.bfloat16
    assert (model.float()(tokens).logits - expected).norm() < 0.02 * expected.norm()
