"""For each of a job's formats, a few lines of Python that load it and print a result.

All that a submitter chose is written with `repr`, so that pasting the lines runs nothing of theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

from offramp.remote.status import JobStatus
from offramp_export.manifest import Bounds, FormatEntry, Manifest, Port

_WEIGHTS = "weights"
_GENAI = """\
model = onnxruntime_genai.Model(str(folder))
generator = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
generator.append_tokens([5, 6, 7])
generator.generate_next_token()
print(generator.get_sequence(0))"""
_TRANSFORMERS = """\
config = transformers.AutoConfig.from_pretrained(path)
model = getattr(transformers, config.architectures[0]).from_pretrained(path)
print(model)"""
_PEFT = """\
kinds = {'CAUSAL_LM': peft.AutoPeftModelForCausalLM, 'SEQ_2_SEQ_LM': peft.AutoPeftModelForSeq2SeqLM,
         'SEQ_CLS': peft.AutoPeftModelForSequenceClassification,
         'TOKEN_CLS': peft.AutoPeftModelForTokenClassification,
         'QUESTION_ANS': peft.AutoPeftModelForQuestionAnswering,
         'FEATURE_EXTRACTION': peft.AutoPeftModelForFeatureExtraction}
kind = kinds.get(peft.PeftConfig.from_pretrained(path).task_type, peft.AutoPeftModel)
print(kind.from_pretrained(path))"""
_LLAMA_CPP = "print(llama_cpp.Llama(path, verbose=False)('Once upon a time')['choices'][0]['text'])"
_WITHOUT_INPUTS = {
    "huggingface": ("transformers", _TRANSFORMERS),
    "adapter": ("peft", _PEFT),
    "gguf": ("llama_cpp", _LLAMA_CPP),
}


def loading_lines(job: JobStatus, manifest: Manifest, address: str) -> dict[str, str]:
    handle, found = f"offramp.Client({address!r}).job({job.id!r})", {}
    for name, entry in manifest.formats.items():
        if entry.files and entry.files[0] in job.artifacts:
            libraries, uses = _uses(name, entry, manifest)
            found[name] = (
                f"import {', '.join(filter(None, ['offramp', libraries]))}\n\n"
                f"folder = {handle}.download('export')\n"
                + f"path = str(folder / {entry.file!r})\n" * (uses is not _GENAI)
                + uses
            )
    if "weights.safetensors" in job.artifacts:
        found[_WEIGHTS] = f"import offramp\n\nprint({handle}.state_dict())"
    return found


def _uses(name: str, entry: FormatEntry, manifest: Manifest) -> tuple[str, str]:
    file = entry.file or ""
    if "genai_config.json" in entry.files and len(entry.graphs) == 1:
        return "onnxruntime_genai", _GENAI
    if kind := _WITHOUT_INPUTS.get(file.rpartition(".")[2]):
        return kind
    arrays = _arrays(name, entry, manifest)
    if file.endswith(".onnx"):
        feed = "".join(f"    {port!r}: {array},\n" for port, array in arrays.items())
        session = "session = onnxruntime.InferenceSession(path)"
        return "numpy, onnxruntime", f"{session}\nprint(session.run(None, {{\n{feed}}}))"
    inputs = "inputs = [\n" + "".join(f"    {array},\n" for array in arrays.values()) + "]\n"
    if file.endswith(".xml"):
        return "numpy, openvino", f"{inputs}print(openvino.compile_model(path, 'CPU')(inputs)[0])"
    if file.endswith((".pt", ".pt2")):
        load = (
            "torch.jit.load(path)" if file.endswith(".pt") else "torch.export.load(path).module()"
        )
        return "numpy, torch", f"model = {load}\n{inputs}print(model(*map(torch.tensor, inputs)))"
    return "", "print(path)"


def _arrays(name: str, entry: FormatEntry, manifest: Manifest) -> dict[str, str]:
    """Ones, in the shapes of a made-up call that has run, or else in the least that it takes."""
    ports: Sequence[Port] = manifest.ports_of(entry.file or "").inputs
    axes = manifest.parts.get(name.partition("/")[0], manifest).axes
    checks = (check.inputs for each in manifest.formats.values() for check in each.checks)
    known = next((each for each in checks if list(each) == [port.name for port in ports]), None)

    def least(size: int | str | None) -> int:
        bounds = axes.get(str(size), Bounds(None, None))
        step = bounds.multiple_of or 1
        return size if isinstance(size, int) else -(-(bounds.min or 1) // step) * step

    shapes = {p.name: known[p.name].shape if known else tuple(map(least, p.shape)) for p in ports}
    return {port.name: f"numpy.ones({shapes[port.name]!r}, {port.dtype!r})" for port in ports}
