"""Prints the tokens that optimum-onnx generates from a folder. Its input is a JSON request."""

import json
import sys

import torch
import transformers
from optimum import onnxruntime

request = json.load(sys.stdin)
folder = request["folder"]
kind = getattr(onnxruntime, request["kind"].replace("Auto", "ORT"))
model = kind.from_pretrained(folder, subfolder="onnx")
if "audio" in request:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    given = processor(request["audio"], sampling_rate=16_000, return_tensors="pt")
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = request.get("text") or tokenizer.apply_chat_template(
        request["chat"], tokenize=False, add_generation_prompt=True
    )
    given = tokenizer(text, return_tensors="pt")
with torch.no_grad():
    print(json.dumps(model.generate(**given, **request["settings"])[0].tolist()))
