"""`huggingface/` and `adapter/`, opened by Transformers and PEFT alone."""

import copy
import json

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import offramp
from offramp.snapshot import tokens
from offramp_export.graphless import folders
from offramp_export.model import tensors
from tests.client.cli.test_cli import offramp as command
from tests.export.generate.models import tiny
from tests.export.harness import export, recorded_calls

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = torch.randint(3, 99, (2, 11), generator=torch.Generator().manual_seed(5))
TEMPLATE = (
    "{{ strftime_now('%d %b') }}{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)


def tokenizer_of_bytes():
    letters = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tuned(model, config=None, size=0.1, **settings):
    config = config or peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    torch.manual_seed(1)
    for each in adapted.parameters():
        if each.requires_grad:
            each.data += size * torch.randn_like(each)
    return adapted


def from_disk(folder, name="Llama", dtype=torch.float32, **changes):
    tiny(name, **changes).to(dtype).save_pretrained(folder / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def logits(model):
    with torch.no_grad():
        return copy.deepcopy(model).float().eval()(input_ids=IDS).logits


def opened(outcome):
    assert outcome.entry("huggingface")["files"]
    folder = outcome.workspace.output / "huggingface"
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


ADAPTERS = {
    "LoRA": {},
    "DoRA": {"use_dora": True},
    "a tied embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "a trained head": {"modules_to_save": ["lm_head", "norm"]},
    "trained tokens": {"trainable_token_indices": IDS[0, :3].tolist()},
    "IA3": {"config": peft.IA3Config()},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_both_folders_give_the_tuned_models_logits(tmp_path, kind):
    model = tuned(from_disk(tmp_path, tie_word_embeddings=True), **copy.deepcopy(ADAPTERS[kind]))
    expected, recorded = logits(model), recorded_calls(model, [((), {"input_ids": IDS[:1]})])
    outcome = export(tmp_path, model, formats=("huggingface", "adapter"), recorded=recorded)

    merged = opened(outcome)
    torch.testing.assert_close(logits(merged), expected, atol=1e-3, rtol=1e-3)
    is_tied = merged.lm_head.weight is merged.model.embed_tokens.weight
    assert merged.config.tie_word_embeddings == is_tied
    assert is_tied == (kind not in ("a tied embedding", "a trained head"))
    applied = peft.AutoPeftModel.from_pretrained(outcome.workspace.output / "adapter")
    torch.testing.assert_close(logits(applied), expected, atol=1e-3, rtol=1e-3)
    assert outcome.report.proof == "trainer"


def test_the_folder_has_the_checkpoints_own_keys_and_dtype_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_SHARD", "30KB")
    monkeypatch.setattr(tensors, "PROTOBUF_LIMIT", 0)  # So it is widened on demand, as at 7B.
    monkeypatch.setattr(tensors, "_ON_DEMAND_BYTES", 0)
    base = from_disk(tmp_path, "Mixtral", torch.bfloat16)
    base.config.use_cache = False
    model = tuned(base, target_modules=["q_proj", "v_proj"])
    base.model.layers[0] = checkpoint_wrapper(base.model.layers[0])
    outcome = export(tmp_path, model, formats=("huggingface", "adapter"))

    assert opened(outcome).config.use_cache
    shards = sorted((outcome.workspace.output / "huggingface").glob("model-*.safetensors"))
    ours = {key: each for shard in shards for key, each in load_file(shard).items()}
    theirs = load_file(tmp_path / "base/model.safetensors")
    assert (len(shards) > 1, ours.keys()) == (True, theirs.keys())
    assert {each.dtype for each in ours.values()} == {torch.bfloat16}
    changed = {key.split(".")[-2] for key in ours if not torch.equal(ours[key], theirs[key])}
    assert changed == {"q_proj", "v_proj"}


def test_a_merge_that_rounding_undoes_is_refused_and_its_adapter_is_not(tmp_path):
    def model():
        return tuned(tiny("Llama").bfloat16(), size=3e-4)

    refused = export(tmp_path, model(), formats=("huggingface",))
    assert (refused.code, "of the adapter's effect" in refused.message) == ("precision_lost", True)
    assert export(tmp_path, model(), formats=("adapter",)).entry("adapter")["proof"]


def test_an_adapter_holds_the_embeddings_only_if_they_were_resized(tmp_path):
    def keys(size):
        model = from_disk(tmp_path)
        model.resize_token_embeddings(size, mean_resizing=False)
        outcome = export(tmp_path, tuned(model), formats=("adapter",), base_vocabulary=99)
        saved = load_file(outcome.workspace.output / "adapter/adapter_model.safetensors")
        return {key.split(".")[-2] for key in saved} - {"lora_A", "lora_B"}

    assert (keys(99), keys(104)) == (set(), {"embed_tokens", "lm_head"})


def _with_a_trained_norm():
    model = tuned(tiny("Llama"))
    model.get_base_model().model.norm.weight.requires_grad_()
    return model


def _with_a_hook():
    model = tiny("Llama")
    model.model.norm.register_forward_hook(lambda module, args, output: output * 1.01)
    return model


def _rounded(change):
    """A merge in bfloat16 is allowed 5% for its rounding, and this change is within that."""
    model = tuned(tiny("Llama", initializer_range=0.05).bfloat16())
    change(model.base_model.model.model)
    return model


def _scale(module, args, output):
    return output * 1.01


def _merged_already():
    model = tuned(tiny("Llama"))
    model.merge_adapter()
    return model


def _with_a_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return tuned(tiny("Llama"), config)


@pytest.mark.parametrize(
    ("format", "model", "cause"),
    [
        ("adapter", lambda: tiny("Llama"), "no PEFT adapter"),
        ("adapter", _with_a_trained_norm, "'model.norm.weight' of the base are trained"),
        ("adapter", lambda: tuned(tiny("Llama"), init_lora_weights="olora"), "changed the base"),
        ("adapter", _merged_already, "does not repeat"),
        ("huggingface", _with_a_hook, "a hook"),
        ("huggingface", lambda: _rounded(lambda m: m.norm.register_forward_hook(_scale)), "a hook"),
        (
            "huggingface",
            lambda: _rounded(lambda m: m.layers[0].mlp.up_proj.register_forward_hook(_scale)),
            "a hook",
        ),
        (
            "huggingface",
            lambda: _rounded(lambda m: setattr(m.layers[0].self_attn, "scaling", 0.3)),
            "a patch",
        ),
        ("huggingface", _with_a_prompt, "learned prompt"),
        ("huggingface", lambda: torch.nn.Embedding(99, 2), "this is a Embedding"),
    ],
)
def test_what_the_files_would_lose_is_refused(tmp_path, format, model, cause):
    outcome = export(tmp_path, model(), IDS, formats=(format,))
    assert cause in outcome.message
    assert not outcome.report.artifacts


@pytest.mark.parametrize("format", ["huggingface", "adapter"])
def test_rounded_rotary_frequencies_are_proved_as_a_user_loads_them(tmp_path, format):
    def outcome(length):
        model = tuned(tiny("Llama", head_dim=64, max_position_embeddings=4096).bfloat16())
        ids = torch.randint(3, 99, (1, length), generator=torch.Generator().manual_seed(0))
        return export(tmp_path, model, ids, formats=(format,))

    assert any("inv_freq" in each for each in outcome(8).report.warnings)
    assert "model.to() has rounded 'model.rotary_emb.inv_freq'" in outcome(1500).message


def test_any_model_of_the_library_gets_a_folder_beside_its_graph(tmp_path):
    config = transformers.LlamaConfig.from_dict(tiny("Llama", num_hidden_layers=1).config.to_dict())
    model = tuned(transformers.LlamaForSequenceClassification(config), task_type="SEQ_CLS")
    expected = logits(model)
    formats = "huggingface", "torchscript"
    outcome = export(tmp_path, model, IDS, formats=formats, merge_lora=True)

    assert outcome.entry("torchscript")["file"] == "model.pt"
    kind = transformers.AutoModelForSequenceClassification
    fresh = kind.from_pretrained(outcome.workspace.output / "huggingface")
    torch.testing.assert_close(logits(fresh), expected, atol=1e-4, rtol=1e-3)


def _without_an_added_token(tokenizer, folder):
    tokenizer.add_tokens("<tool>")


def _with_another_template(tokenizer, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("</s>", ""))


def _with_another_stop(tokenizer, folder):
    tokenizer.eos_token = "<pad>"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_without_an_added_token, "The text '<tool>' differs in huggingface"),
        (_with_another_template, "A conversation in the chat template differs"),
        (_with_another_stop, "tokenizer gives [0], and transformers gives [2]"),
    ],
)
def test_a_folder_must_tokenize_as_the_trainer_did(tmp_path, change, cause):
    (tokenizer := tokenizer_of_bytes()).save_pretrained(files := tmp_path / "tokenizer")
    change(tokenizer, files)
    model, trainers = tiny("Llama", vocab_size=260), tokens.of(tokenizer)
    outcome = export(tmp_path, model, formats=("huggingface",), files=files, tokens=trainers)
    assert (outcome.code, cause in outcome.message) == ("tokens_differ", True)


def test_a_patch_of_the_library_does_not_pass_for_the_folders_own(tmp_path, monkeypatch):
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm
    monkeypatch.setattr(norm, "forward", lambda self, x: x * self.weight)
    with pytest.raises(offramp.ExportFailed, match="huggingface does not repeat"):
        offramp.export(tiny("Llama"), folder=tmp_path, formats=["huggingface"])


def test_an_adapter_goes_through_a_server_and_is_pushed_again(tmp_path, server, client, run_name):
    model, tokenizer = from_disk(tmp_path, vocab_size=259), tokenizer_of_bytes()
    tokenizer.add_tokens("<tool>")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = tuned(model, task_type="CAUSAL_LM")
    with offramp.Exporter(server.address, run=run_name, token=server.token) as exporter:
        job = exporter.submit(model, formats=["adapter"], files=tokenizer)
        assert (job.wait().error, job.status().proof, job.status().warnings) == (
            None,
            "trainer",
            (),
        )
    adapter = job.download(tmp_path / "first") / "adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")

    moved = (tmp_path / "base").rename(tmp_path / "moved")
    words = "push", adapter, "--run", run_name, "--format", "huggingface"
    assert "pass --base" in command(*words, code=1)
    command(*words, "--base", moved)
    folder = client.job(f"{run_name}@latest").download(tmp_path / "second") / "huggingface"
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-3, rtol=1e-3)
    assert tokens.of(transformers.AutoTokenizer.from_pretrained(folder)) == tokens.of(tokenizer)
