"""Models that read pictures, and those with other caches, in the runtimes that have their type."""

import json

import numpy
import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from offramp import Client
from offramp.snapshot import prompts
from tests.client.cli.test_cli import offramp
from tests.export.generate.models import greedy, prompt, seeing, served_by_genai, tiny

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1800)]

GREEDY = {"max_new_tokens": 8, "do_sample": False}
WITH_PICTURES = "AutoModelForImageTextToText"


def picture(width=200, height=120):
    made = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(made).ellipse((20, 20, 100, 100), "red")
    ImageDraw.Draw(made).text((105, 40), "EXIT", "black", font_size=36)
    return made


@pytest.mark.parametrize("name", ["Llava", "Gemma3", "Qwen2-VL", "Qwen2.5-VL", "Qwen3-VL"])
def test_a_small_model_generates_alike_in_transformers_js(name, download, answer):
    folder = download(model := seeing(name))
    with torch.no_grad():
        given = prompts.with_pictures(model, [2], first=3)
    if "image_grid_thw" in given:  # Its code there looks for the token before each picture.
        starts = given["mm_token_type_ids"].diff(append=torch.zeros(1, 1)) == 1
        given["input_ids"][starts] = model.config.vision_start_token_id
    expected = model.generate(**given, **GREEDY, bad_words_ids=[[97], [98]])[0].tolist()

    settings = GREEDY | {"bad_words_ids": [[97], [98]]}
    request = {"kind": WITH_PICTURES, "tensors": given, "settings": settings}
    assert answer("transformers.js", folder=folder, **request) == expected


def test_smolvlm_describes_a_picture_alike(download, answer):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    given = dict(processor(text=text, images=[picture()], return_tensors="pt"))
    given["pixel_attention_mask"] = given["pixel_attention_mask"].bool()
    expected = model.generate(**given, **GREEDY)[0].tolist()

    assert "red" in processor.decode(expected[-8:]).lower()
    request = {"kind": WITH_PICTURES, "tensors": given, "settings": GREEDY}
    assert answer("transformers.js", folder=download(model, files=processor), **request) == expected


def test_trocr_reads_alike(download, answer):
    model = tiny("TrOCR")
    given = {"pixel_values": prompt(model)[:1]}
    request = {"kind": "AutoModelForVision2Seq", "tensors": given, "settings": GREEDY}

    expected = model.generate(**given, **GREEDY)[0].tolist()
    assert answer("transformers.js", folder=download(model), **request) == expected


@pytest.mark.parametrize("name", ["LFM2", "Qwen3.5", "prefix"])
def test_other_caches_generate_alike(name, download, answer):
    model = tiny("Llama" if name == "prefix" else name)
    if name == "prefix":
        model = peft.get_peft_model(
            model, peft.PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=3)
        )
    folder, ids = download(model.eval()), prompt(model, 70)[:1]
    (expected,) = greedy(model, ids, 8)

    assert 2 not in expected
    assert served_by_genai(folder, ids[0].tolist(), 8) == expected
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    request = {"kind": "AutoModelForCausalLM", "tensors": given, "settings": GREEDY}
    assert answer("transformers.js", folder=folder, **request)[-8:] == expected


def tokenizer_with(*special):
    made = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    made.add_special_tokens({"additional_special_tokens": list(special)})
    return made, made.convert_tokens_to_ids(special)


@pytest.mark.parametrize("name", ["Gemma3", "Qwen2.5-VL"])
def test_onnxruntime_genai_takes_a_picture_file(name, download, tmp_path):
    import onnxruntime_genai as genai

    if name == "Gemma3":
        tokenizer, (_, image, _) = tokenizer_with(
            "<start_of_image>", "<image_soft_token>", "<end_of_image>"
        )
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
        changes, text = {"mm_tokens_per_image": 256}, "Look: <start_of_image> What is it?"
    else:
        marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
        tokenizer, (start, image, _) = tokenizer_with(*marks)
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, max_pixels=64 * 64)
        changes, text = {"vision_start_token_id": start}, f"Look: {''.join(marks)} What is it?"
    model = seeing(name, len(tokenizer), 64, image_token_id=image, **changes)
    folder = download(model, files=[tokenizer, processor])
    picture().save(tmp_path / "picture.png")

    served = genai.Model(str(folder))
    theirs = served.create_multimodal_processor()(
        text, images=genai.Images.open(str(tmp_path / "picture.png"))
    )
    generator = genai.Generator(served, genai.GeneratorParams(served))
    generator.set_inputs(theirs)
    for _ in range(8):
        generator.generate_next_token()

    given = dict(processor(picture(), return_tensors="pt"))
    pixels = theirs["pixel_values"].as_numpy()
    numpy.testing.assert_allclose(pixels, given["pixel_values"], atol=0.03)  # One level of 255.
    ids = torch.tensor(theirs["input_ids"].as_numpy()).long()
    given |= {"pixel_values": torch.tensor(pixels), **prompts.token_types(model, ids)}
    given.pop("num_crops", None)
    assert generator.get_sequence(0).tolist() == model.generate(ids, **given, **GREEDY)[0].tolist()


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_a_pushed_folder_with_two_towers_embeds_alike(
    kind, client, run_name, tmp_path, fetch, answer
):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = getattr(transformers, f"{kind}Config")(
        text_config=sizes | {"vocab_size": 50, "eos_token_id": 2},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )
    (model := getattr(transformers, f"{kind}Model")(config).eval()).save_pretrained(
        tmp_path / "saved"
    )
    pushed = offramp("push", tmp_path / "saved", "--run", run_name, "--format", "onnx", "--json")
    folder = fetch(Client().job(json.loads(pushed)["id"]))

    ids = torch.randint(3, 50, (4, 11))
    for side, tower, given in (
        ("text", "Text", {"input_ids": ids, "attention_mask": torch.ones_like(ids)}),
        ("image", "Vision", {"pixel_values": torch.randn(1, 3, 8, 8)}),
    ):
        suffix, output = (
            ("WithProjection", f"{side}_embeds") if kind == "CLIP" else ("", "pooler_output")
        )
        request = {"kind": f"{kind}{tower}Model{suffix}", "tensors": given, "output": output}
        theirs = torch.tensor(answer("transformers.js", folder=folder, **request))
        expected = getattr(model, f"get_{side}_features")(**given).pooler_output
        torch.testing.assert_close(theirs, expected, atol=1e-4, rtol=1e-4)
