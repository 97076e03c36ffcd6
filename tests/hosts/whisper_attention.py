"""Writes the inputs of each attention in Whisper tiny's encoder, as it hears a recording of speech.

The model is OpenAI's, from Hugging Face, and the recording is whisper.cpp's sample. Each file, LAYER.bin, holds
F16 queries, keys and values as [3, heads, tokens, 64].
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors.numpy import load_file

MODEL = "openai/whisper-tiny"
LAYERS, HEAD = 4, 64
# The model hears 30 seconds at 16 kHz, in overlapping frames.
SAMPLES, FRAME, HOP = 480_000, 400, 160
Floats = NDArray[np.floating]


def log_mel_spectrogram(recording: Path) -> Floats:
    """The recording is repeated to fill the time, since silence would make the test easier."""
    with wave.open(str(recording)) as sound:
        samples = np.resize(np.frombuffer(sound.readframes(SAMPLES), np.int16) / 32768, SAMPLES)
    config = json.loads(Path(hf_hub_download(MODEL, "preprocessor_config.json")).read_text())
    frames = sliding_window_view(np.pad(samples, FRAME // 2, "reflect"), FRAME)[:SAMPLES:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    logarithms = np.log10(np.maximum(power @ np.array(config["mel_filters"]).T, 1e-10))
    return np.asarray(np.maximum(logarithms, logarithms.max() - 8) / 4 + 1, np.float32)


def gelu(x: Floats) -> Floats:
    return np.asarray(0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x))))


class Encoder:
    def __init__(self) -> None:
        tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.tensors = {name.removeprefix("model.encoder."): values for name, values in tensors.items()}

    def linear(self, name: str, x: Floats) -> Floats:
        weights = self.tensors[f"{name}.weight"]
        return np.asarray(x @ weights.reshape(len(weights), -1).T + self.tensors.get(f"{name}.bias", 0))

    def norm(self, name: str, x: Floats) -> Floats:
        normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return np.asarray(normed * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"])

    def embed(self, x: Floats) -> Floats:
        for name, stride in [("conv1", 1), ("conv2", 2)]:
            patches = sliding_window_view(np.pad(x, [(1, 1), (0, 0)]), 3, axis=0)[::stride]
            x = gelu(self.linear(name, patches.reshape(len(patches), -1)))
        return np.asarray(x + self.tensors["embed_positions.weight"])

    def block(self, name: str, x: Floats) -> tuple[Floats, Floats]:
        """Its output, and the inputs of its attention."""
        normed = self.norm(f"{name}.self_attn_layer_norm", x)
        projections = np.array([self.linear(f"{name}.self_attn.{part}_proj", normed) for part in "qkv"])
        queries, keys, values = inputs = projections.reshape(3, len(x), -1, HEAD).swapaxes(1, 2)
        scores = queries @ keys.mT * HEAD**-0.5
        weights = np.exp(scores - scores.max(2, keepdims=True))
        attended = weights @ values / weights.sum(2, keepdims=True)
        x = x + self.linear(f"{name}.self_attn.out_proj", attended.swapaxes(0, 1).reshape(x.shape))
        hidden = gelu(self.linear(f"{name}.fc1", self.norm(f"{name}.final_layer_norm", x)))
        return x + self.linear(f"{name}.fc2", hidden), inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("samples", type=Path, help="whisper.cpp's folder of recordings")
    arguments = parser.parse_args()
    encoder = Encoder()
    x = encoder.embed(log_mel_spectrogram(arguments.samples / "jfk.wav"))
    for layer in range(LAYERS):
        x, inputs = encoder.block(f"layers.{layer}", x)
        (arguments.folder / f"{layer}.bin").write_bytes(inputs.astype(np.float16).tobytes())


if __name__ == "__main__":
    main()
