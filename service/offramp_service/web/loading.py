"""A few lines of Python that load a job's files, for its page."""

from __future__ import annotations

from offramp.remote.status import JobStatus
from offramp_export.manifest import Manifest

_ONNX = ("model.onnx", "model.int8.onnx", "model.fp16.onnx", "model.int4.onnx")


def loading_lines(job: JobStatus, manifest: Manifest) -> str:
    """Names are written with `repr`, so that pasting the lines runs nothing of a submitter's."""
    if not job.artifacts:
        return ""
    handle = f"offramp.Client().job({job.id!r})"
    if "genai_config.json" in job.artifacts:
        library, uses = "onnxruntime_genai", ["model = onnxruntime_genai.Model(str(folder))"]
    elif file := next((name for name in _ONNX if name in job.artifacts), None):
        feed = ", ".join(f"{port.name!r}: ..." for port in manifest.inputs)
        library = "onnxruntime"
        uses = [
            f"session = onnxruntime.InferenceSession(folder / {file!r})",
            f"outputs = session.run(None, {{{feed}}})",
        ]
    elif "model.pt2" in job.artifacts:
        library, uses = "torch", ["model = torch.export.load(folder / 'model.pt2').module()"]
    elif "model.pt" in job.artifacts:
        library, uses = "torch", ["model = torch.jit.load(folder / 'model.pt')"]
    else:
        return f"import offramp\n\nweights = {handle}.state_dict()"
    return "\n".join(
        [f"import offramp, {library}", "", f"folder = {handle}.download('export')", *uses]
    )
