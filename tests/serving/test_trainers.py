"""`ExportCallback(run=...)` alone, in the trainers that people tune language models with."""

import peft
import pytest
import torch
import transformers

from offramp.transformers import ExportCallback
from tests.client.models import run_onnx, succeeded
from tests.client.test_bundles import word_tokenizer
from tests.export.generate.models import greedy, prompt, served, tiny

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200), pytest.mark.usefixtures("client")]

WORDS = [" ".join(f"w{3 + n * k % 90}" for k in range(3 + n % 5)) for n in range(8)]
COLUMNS = {
    "SFT": {"text": WORDS},
    "DPO": {"prompt": WORDS, "chosen": WORDS[::-1], "rejected": WORDS[1:] + WORDS[:1]},
    "GRPO": {"prompt": WORDS},
}
ARGUMENTS = {"max_steps": 2, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}


@pytest.fixture
def tokenizer():
    import tokenizers

    made = word_tokenizer()
    made.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.pad_token, made.eos_token = "w0", "w2"
    return made


@pytest.mark.parametrize(
    ("kind", "evaluates", "lora", "formats"),
    [
        ("SFT", True, False, None),
        ("SFT", False, True, ["onnx-generate"]),
        ("DPO", True, True, None),
        ("GRPO", False, False, None),
        ("GRPO", True, True, ["onnx-generate"]),
    ],
)
def test_trl(run_name, tmp_path, tokenizer, fetch, kind, evaluates, lora, formats):
    import trl
    from datasets import Dataset

    tiny("Llama").save_pretrained(tmp_path / "base")
    data, callback = Dataset.from_dict(COLUMNS[kind]), ExportCallback(run=run_name, formats=formats)
    settings = ARGUMENTS | {"eval_strategy": "epoch" if evaluates else "no", "learning_rate": 0.01}
    settings |= {"max_completion_length": 4, "num_generations": 2} if kind == "GRPO" else {}
    reward = {"reward_funcs": lambda completions, **_: [*map(float, map(len, completions))]}
    trainer = getattr(trl, f"{kind}Trainer")(
        str(tmp_path / "base"),
        args=getattr(trl, f"{kind}Config")(tmp_path, **settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        callbacks=[callback],
        **reward if kind == "GRPO" else {},
    )
    trainer.train()
    folder, status = fetch(job := callback.jobs[-1]), job.status()

    assert (status.proof, status.warnings) == ("trainer", ())
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    ids = prompt(model, 11)
    if formats:
        assert served(folder, ids, 4) == greedy(model, ids, 4)
    else:
        ours = run_onnx(job, input_ids=ids, attention_mask=torch.ones_like(ids))
        torch.testing.assert_close(ours, model(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("formats", [None, ["onnx-generate"]])
def test_seq2seq_trainer_that_generates_in_its_evaluation(run_name, tmp_path, tokenizer, formats):
    model, callback = tiny("T5"), ExportCallback(run=run_name, formats=formats)
    rows = [
        {"input_ids": (ids := tokenizer(text).input_ids), "labels": ids[::-1]} for text in WORDS
    ]
    transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(
            tmp_path, eval_strategy="epoch", predict_with_generate=True, **ARGUMENTS
        ),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        rows,
        rows,
        compute_metrics=lambda _: {},
        callbacks=[callback],
    ).train()

    status = succeeded(callback.jobs[-1]).status()
    assert (status.proof, status.warnings) == ("trainer", ())
