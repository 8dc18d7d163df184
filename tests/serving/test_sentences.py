"""Models of sentence-transformers, from their trainer to that library's own ONNX back end."""

import json

import numpy
import onnxruntime
import pytest
import tokenizers

from offramp import Client
from offramp.transformers import ExportCallback
from tests.client.cli.test_cli import offramp

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200)]

ENCODER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Hello.", "The quick brown fox jumps over the lazy dog. " * 9, "Ünïcödé, 你好", "a b"]


@pytest.fixture
def library():
    import sentence_transformers

    return sentence_transformers


def assert_embeds_alike(folder, model, answer):
    expected = model.encode(TEXTS)
    theirs = answer("optimum", folder=folder, kind="SentenceTransformer", texts=TEXTS)
    numpy.testing.assert_allclose(theirs, expected, atol=1e-5)

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(TEXTS)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: [getattr(row, field) for row in rows] for name, field in fields.items()}
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    numpy.testing.assert_allclose(session.run(["sentence_embedding"], feed)[0], expected, atol=1e-5)


def test_its_trainer_needs_only_the_callback(library, client, run_name, tmp_path, fetch, answer):
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules

    model = library.SentenceTransformer(ENCODER)
    model = library.SentenceTransformer(
        modules=[model[0], model[1], modules.Dense(384, 8), model[2]]
    )
    pairs = {"query": [f"Who is Jane Doe {n}?" for n in range(8)], "text": TEXTS * 2}
    callback = ExportCallback(run=run_name, keep_local=2)
    library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(
            tmp_path, num_train_epochs=2, eval_strategy="epoch", save_strategy="no", use_cpu=True
        ),
        Dataset.from_dict(pairs),
        Dataset.from_dict(pairs),
        losses.MultipleNegativesRankingLoss(model),
        callbacks=[callback],
    ).train()

    assert_embeds_alike(fetch(job := callback.jobs[1]), model, answer)
    assert (job.status().proof, job.status().graph_reused) == ("trainer", True)
    spool = callback._driver.exporter._spool.folder
    sent = b"".join(path.read_bytes() for path in spool.rglob("*") if path.is_file())
    assert b"pooling_mode" in sent
    assert b"Jane Doe" not in sent


def test_a_cross_encoder_needs_no_example(library, download, answer):
    model, pairs = library.CrossEncoder(RANKER), [[TEXTS[0], each] for each in TEXTS]
    folder = download(model, ["onnx", "onnx-int8"])

    theirs = answer("optimum", folder=folder, kind="CrossEncoder", texts=pairs)
    numpy.testing.assert_allclose(theirs, model.predict(pairs), atol=1e-4)
    assert (folder / "onnx/model_quantized.onnx").exists()


def test_a_pushed_folder_keeps_its_pooling(library, client, run_name, tmp_path, fetch, answer):
    (model := library.SentenceTransformer(ENCODER)).save(str(tmp_path / "saved"))
    pushed = offramp("push", tmp_path / "saved", "--run", run_name, "--format", "onnx", "--json")

    assert_embeds_alike(fetch(Client().job(json.loads(pushed)["id"])), model, answer)
