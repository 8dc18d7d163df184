"""Diffusers pipelines, in optimum-onnx."""

import json

import peft
import pytest
import torch
import transformers

from offramp import Client
from tests.client.cli.test_cli import offramp

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200)]

CALL = {"num_inference_steps": 3, "output_type": "pt"}
CALLS = [
    CALL | {"prompt": "a cat", "height": 32, "width": 32},
    CALL | {"prompt": ["a dog", "the sea"], "height": 48, "width": 24, "guidance_scale": 1},
]


def text_side(kind="CLIPTextModel"):
    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({w: n for n, w in enumerate(words)}, [])
    tokenizer.model_max_length = 12
    config = transformers.CLIPTextConfig(
        vocab_size=54,
        hidden_size=16,
        projection_dim=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=12,
        bos_token_id=52,
        eos_token_id=53,
    )
    return getattr(transformers, kind)(config).eval(), tokenizer


def autoencoder(**changes):
    import diffusers

    sides = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **sides, **changes)


def unet(**changes):
    import diffusers

    settings = {
        "block_out_channels": [8, 16],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "cross_attention_dim": 16,
    }
    return diffusers.UNet2DConditionModel(
        16, layers_per_block=1, norm_num_groups=4, attention_head_dim=2, **settings | changes
    )


def stable_diffusion():
    import diffusers

    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        autoencoder(), *text_side(), unet(), scheduler, None, None, requires_safety_checker=False
    )


def extra_large():
    import diffusers

    (one, first), (two, second) = text_side(), text_side("CLIPTextModelWithProjection")
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    denoiser = unet(cross_attention_dim=32, projection_class_embeddings_input_dim=40, **added)
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(
        autoencoder(), one, two, first, second, denoiser, scheduler
    )


def with_a_transformer():
    import diffusers

    (one, first), (two, second) = (text_side("CLIPTextModelWithProjection") for _ in range(2))
    denoiser = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=32,
    )
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), autoencoder(shift_factor=0.1)
    return diffusers.StableDiffusion3Pipeline(
        denoiser, scheduler, vae, one, first, two, second, None, None
    )


def assert_draws_alike(folder, pipeline, answer):
    images = (pipeline(**each, generator=torch.manual_seed(0)).images for each in CALLS)
    expected = torch.cat([each.flatten() for each in images])
    theirs = torch.tensor(answer("optimum", folder=folder, calls=CALLS))
    assert expected.std() > 0.01
    torch.testing.assert_close(theirs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("build", [extra_large, with_a_transformer])
def test_a_pipeline_with_lora_draws_alike_at_other_sizes(build, exporter, fetch, answer):
    pipeline = build()
    denoiser = pipeline.components.get("unet") or pipeline.transformer
    denoiser.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    denoiser.eval(), pipeline.vae.eval()
    if build is extra_large:
        with exporter.watch(pipeline):
            pipeline(**CALLS[0], generator=torch.manual_seed(0))
    steps = pipeline.scheduler.timesteps.clone()
    job = exporter.submit(pipeline, formats=["onnx"])

    assert pipeline.scheduler.timesteps.equal(steps)
    assert_draws_alike(fetch(job), pipeline, answer)
    assert job.status().proof == "trainer"


def test_a_pushed_pipeline_needs_no_example(client, run_name, tmp_path, fetch, answer):
    (pipeline := stable_diffusion()).save_pretrained(tmp_path / "saved")
    pushed = offramp("push", tmp_path / "saved", "--run", run_name, "--json")

    folder = fetch(Client().job(json.loads(pushed)["id"]))
    assert_draws_alike(folder, pipeline, answer)
    assert (folder / "vae_encoder/model.onnx").exists()
