"""docs/reference/protocol.md, run as it is written: a shell, grpcurl, and no code of Offramp's."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import save_file

from tests.support import program

GUIDE = Path(__file__).parents[2] / "docs" / "reference" / "protocol.md"


def test_the_guide_exports_a_safetensors_file(server, tmp_path):
    random = np.random.default_rng(0)
    weight, bias = random.random((300, 1000), "f4"), random.random(300, "f4")
    save_file({"weight": weight, "bias": bias}, tmp_path / "weights.safetensors")
    save_file({"x": random.random((2, 1000), "f4")}, tmp_path / "extras.safetensors")

    script = "\n".join(re.findall(r"```bash\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    path = f"{os.environ['PATH']}:{Path(program('grpcurl')).parent}"
    env = os.environ | server.client_env | {"PATH": path}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=env, check=True)

    assert json.loads((tmp_path / "job.json").read_text())["job"]["state"] == "JOB_STATE_SUCCEEDED"
    x = random.random((5, 1000), "f4")
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(output, x @ weight.T + bias, rtol=1e-5)
