"""Prints vLLM's greedy tokens for a chat, through the folder's own tokenizer."""

import json
import sys

import vllm

if __name__ == "__main__":
    request = json.load(sys.stdin)
    settings = {"dtype": "float32", "max_model_len": 256, "enforce_eager": True}
    model = vllm.LLM(request["folder"], kv_cache_memory_bytes=2**28, **settings)
    (result,) = model.chat(request["chat"], vllm.SamplingParams(temperature=0, max_tokens=20))
    print("\n" + json.dumps([*result.prompt_token_ids, *result.outputs[0].token_ids]))
