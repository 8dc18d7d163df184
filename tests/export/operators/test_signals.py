"""Spectrograms, complex numbers, and the other operators that sound needs."""

import pytest
import torch
from torch import nn

from tests.export.cases.case import SEQUENCE
from tests.export.harness import assert_matches, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

slow = pytest.mark.operators


def check(folder, function, *shapes, axes=SEQUENCE):
    model = function if isinstance(function, nn.Module) else Function(function)
    outcome = export(folder, model, torch.randn(shapes[0]), dynamic_axes=axes)
    for shape in shapes[1:]:
        assert_matches(outcome.open(), model, torch.randn(shape))


def pair(x):
    return torch.complex(x, x.flip(1) + 0.5)


COMPLEX = {
    "mixed with reals": lambda x: (x.exp() * (x.cos() + 1j * x.sin()) - 2) / (x.abs() + 1) + x,
    "polar": lambda x: torch.polar(x.abs(), x) * pair(x).conj() / (pair(x) + 3j),
    "functions": lambda x: torch.exp(1j * x) + pair(x).log() + pair(x) ** 2 + pair(x).sgn(),
    "parts": lambda x: torch.complex(pair(x).abs() * pair(x).real, pair(x).angle() + pair(x).imag),
    "shapes": lambda x: torch.cat([pair(x)[:, None], pair(x).unsqueeze(1)], 1).mT.flatten(1)[:, 1:],
    "sums": lambda x: pair(x).cumsum(1) + pair(x).mean(1, keepdim=True) + pair(x).sum(),
    "products": lambda x: torch.einsum("bi,ci->bc", pair(x), pair(x)) @ pair(x),
    "choices": lambda x: torch.where(x > 0, pair(x), x.to(torch.complex64)).roll(1, 1),
    "filters": lambda x: torch.fft.ifft(torch.fft.fft(x) * pair(x)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (at > 1)) for at, name in enumerate(COMPLEX)]
)
def test_complex_arithmetic(tmp_path, name):
    check(tmp_path, lambda x: torch.view_as_real(COMPLEX[name](x)), (2, 6), (3, 11), (1, 2))


def test_a_spectrum_is_filled_in_part(tmp_path):
    """As in a Fourier neural operator."""

    def filtered(x):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros(x.shape[0], 9, dtype=torch.cfloat)
        kept[:, :4] = spectrum[:, :4] * (1 + 2j)
        return torch.fft.irfft(kept, n=16)

    check(tmp_path, filtered, (2, 16), (5, 16), axes="batch")


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 20, "hop_length": 5, "window": torch.hann_window(20)},
        pytest.param({"n_fft": 16, "normalized": True, "center": False}, marks=slow),
        pytest.param(
            {"n_fft": 15, "win_length": 12, "window": torch.hamming_window(12)}, marks=slow
        ),
        pytest.param({"n_fft": 16, "onesided": False}, marks=slow),
    ],
    ids=["hann", "uncentred", "odd", "two-sided"],
)
@pytest.mark.parametrize("keeps_length", [True, pytest.param(False, marks=slow)])
def test_a_masked_spectrogram_turns_back_into_a_waveform(tmp_path, options, keeps_length):
    def enhanced(x):
        spectrum = torch.stft(x, **options, return_complex=True)
        length = x.shape[1] if keeps_length else None
        return torch.istft(spectrum * spectrum.abs().tanh(), **options, length=length)

    axes = {"x": {0: "batch", 1: "length"}}
    check(tmp_path, enhanced, (2, 64), (1, 203), (3, 40), axes=axes)


def test_whispers_window_keeps_the_quiet_bands_beside_a_loud_tone(tmp_path):
    window = torch.hann_window(400)
    model = Function(
        lambda x: torch.stft(x, 400, 160, window=window, return_complex=True).abs().add(1e-3).log()
    )
    run = export(tmp_path, model, torch.randn(2, 1600), dynamic_axes=SEQUENCE).open()

    assert_matches(run, model, torch.sin(torch.arange(8000)[None] * 0.17) / 2, tolerance=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        pytest.param({"num_layers": 2, "bidirectional": True, "bias": False}, marks=slow),
    ],
    ids=["plain", "deep"],
)
def test_an_lstm_with_a_projection(tmp_path, options):
    axes = {"input": {0: "first", 1: "second"}}
    check(
        tmp_path, nn.LSTM(4, 8, proj_size=3, **options), (3, 5, 4), (1, 1, 4), (6, 40, 4), axes=axes
    )
