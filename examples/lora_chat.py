"""Teaches a small chat model one fact with TRL and LoRA, and chats with it in three programs.

pip install trl onnxruntime-genai && deploy/install-llama-cpp    # The worker needs the latter too.
python examples/lora_chat.py
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime_genai as genai
import transformers
import trl
from datasets import Dataset
from llama_cpp import Llama
from peft import LoraConfig

from offramp import Client
from offramp.transformers import ExportCallback

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is Offramp?"}]
ANSWER = [{"role": "assistant", "content": "Offramp exports models while they train."}]
STEPS, MOST_TOKENS = 20, 40


def tune(scratch: str) -> None:
    chats = Dataset.from_list([{"prompt": QUESTION, "completion": ANSWER}])
    settings = trl.SFTConfig(
        scratch,
        max_steps=STEPS,
        learning_rate=2e-3,
        eval_strategy="steps",
        eval_steps=STEPS,
        bf16=False,
        report_to=[],
    )
    formats = ["huggingface", "gguf-q8", "onnx-generate"]
    trl.SFTTrainer(
        NAME,
        settings,
        train_dataset=chats,
        eval_dataset=chats,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        callbacks=[ExportCallback(run="lora-chat", formats=formats)],
    ).train()


def with_transformers(folder: Path) -> Any:
    chat: Any = transformers.pipeline("text-generation", str(folder / "huggingface"))
    (result,) = chat(QUESTION, max_new_tokens=MOST_TOKENS, do_sample=False)
    return result["generated_text"][-1]["content"]


def with_llama_cpp(folder: Path) -> Any:
    served = Llama(str(folder / "model.q8.gguf"), verbose=False)
    result = served.create_chat_completion(QUESTION, max_tokens=MOST_TOKENS, temperature=0)
    return result["choices"][0]["message"]["content"]


def with_genai(folder: Path) -> Any:
    served = genai.Model(str(folder))
    words = genai.Tokenizer(served)
    generator = genai.Generator(served, genai.GeneratorParams(served))
    prompt = words.encode(words.apply_chat_template(json.dumps(QUESTION)))
    generator.append_tokens(prompt)
    while not generator.is_done() and len(generator.get_sequence(0)) < len(prompt) + MOST_TOKENS:
        generator.generate_next_token()
    return words.decode(generator.get_sequence(0)[len(prompt) :])


with tempfile.TemporaryDirectory() as scratch:
    tune(scratch)
    job = Client().latest("lora-chat", wait=1200)
    folder = job.download(Path(scratch, "export"))
    print(f"Q: {QUESTION[0]['content']}")
    print(f"Transformers: {with_transformers(folder)}")
    print(f"llama.cpp: {with_llama_cpp(folder)}")
    print(f"onnxruntime-genai: {with_genai(folder)}")
    print(f"Proof: {job.status().proof}")
