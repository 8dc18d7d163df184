"""`torch.istft`, whose own operator has no translation and takes only a fixed `length`."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """One transposed convolution both transforms the frames and adds them where they overlap."""
    parts = torch.view_as_real(input)
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    window = parts.new_ones(width) if window is None else window
    window = functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))

    # The upper half of a real signal's spectrum mirrors the lower, which therefore counts twice.
    bins = torch.arange(n_fft // 2 + 1)[:, None]
    angles = (bins * torch.arange(n_fft) % n_fft).double() * (2 * math.pi / n_fft)
    weights = (1 + (2 * bins % n_fft != 0).double()) / (math.sqrt(n_fft) if normalized else n_fft)
    basis = torch.cat([weights * angles.cos(), -weights * angles.sin()]).to(parts.dtype) * window
    frames = torch.cat(parts[..., : n_fft // 2 + 1, :, :].unbind(-1), -2)
    frames = frames if input.dim() == 3 else frames[None]
    total = functional.conv_transpose1d(frames, basis[:, None], stride=hop)[:, 0]
    ones = torch.ones_like(frames[:1, :1])
    envelope = functional.conv_transpose1d(ones, window.square()[None, None], stride=hop)[:, 0]

    start = n_fft // 2 if center else 0
    wave = (total / envelope)[:, start : (-start or None) if length is None else None]
    wave = wave if length is None else functional.pad(wave, (0, length - wave.shape[1]))
    return wave if input.dim() == 3 else wave[0]
