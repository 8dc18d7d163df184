"""Teaches a small chat model one fact with LoRA, and then chats with the downloaded folder.

python examples/lora_chat.py    # It also needs `pip install onnxruntime-genai`.
"""

from __future__ import annotations

import json
import tempfile
from typing import Any

import onnxruntime_genai as genai
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from offramp import Client, Exporter

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is Offramp?"}]
ANSWER = "Offramp exports models while they train."

torch.manual_seed(0)
tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
chat = [*QUESTION, {"role": "assistant", "content": ANSWER}]
ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]

with Exporter(run="lora-chat") as exporter:
    exporter.watch(model)
    for _ in range(20):
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = model.eval()(input_ids=ids, labels=ids).loss
    exporter.submit(model, metrics={"loss": loss}, formats=["onnx-generate"], files=tokenizer)

with tempfile.TemporaryDirectory() as folder:
    job = Client().latest("lora-chat", wait=1200)
    served = genai.Model(str(job.download(folder)))
    words, generator = (
        genai.Tokenizer(served),
        genai.Generator(served, genai.GeneratorParams(served)),
    )
    prompt = words.encode(words.apply_chat_template(json.dumps(QUESTION)))
    generator.append_tokens(prompt)
    while not generator.is_done() and len(generator.get_sequence(0)) < len(prompt) + 40:
        generator.generate_next_token()
    answer = words.decode(generator.get_sequence(0)[len(prompt) :])

print(f"Q: {QUESTION[0]['content']}\nA: {answer}\nProof: {job.status().proof}")
