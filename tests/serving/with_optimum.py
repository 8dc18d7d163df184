"""Prints what optimum-onnx makes of a folder. Its input is a JSON request."""

import json
import sys

import torch
import transformers
from optimum import onnxruntime


def generated(folder, kind, settings, audio=None, text=None, chat=None):
    kind = getattr(onnxruntime, kind.replace("Auto", "ORT"))
    model = kind.from_pretrained(folder, subfolder="onnx")
    if audio:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        given = processor(audio, sampling_rate=16_000, return_tensors="pt")
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = text or tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        given = tokenizer(text, return_tensors="pt")
    return model.generate(**given, **settings)[0]


def of_sentences(folder, kind, texts):
    import sentence_transformers

    model = getattr(sentence_transformers, kind)(folder, backend="onnx")
    return model.predict(texts) if kind == "CrossEncoder" else model.encode(texts)


def drawn(folder, calls, kind="ORTDiffusionPipeline"):
    pipeline = getattr(onnxruntime, kind).from_pretrained(folder)
    images = (pipeline(**each, generator=torch.manual_seed(0)).images for each in calls)
    return torch.cat([each.flatten() for each in images])


request = json.load(sys.stdin)
task = of_sentences if "texts" in request else drawn if "calls" in request else generated
with torch.no_grad():
    print(json.dumps(task(**request).tolist()))
