"""transformers' Whisper in FP16, on a folder of recordings: how many times real time it runs at.

Compare it with the last line of `encoderq run transcribe FOLDER`. The recordings are decoded, and
cut into windows of 30 s, before the clock starts. Features are computed on the device.
"""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from common import report

RATE, WINDOW = 16_000, 480_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("--batch-sizes", nargs="+", type=int, default=[64, 128, 256, 512])
given = parser.parse_args()

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
processor = transformers.AutoProcessor.from_pretrained(given.model)
model = transformers.WhisperForConditionalGeneration.from_pretrained(given.model, dtype=dtype)
model.to(device)


def windows_of(path: Path) -> list[np.ndarray]:
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(path) as file:
        frames = [y for x in file.decode(audio=0) for y in resampler.resample(x)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return [samples[n : n + WINDOW] for n in range(0, len(samples) - WINDOW + 1, WINDOW)]


def transcribe(batch: list[np.ndarray], **options: int) -> list[str]:
    heard = processor(batch, sampling_rate=RATE, return_tensors="pt", device=device)
    ids = model.generate(heard.input_features.to(device, dtype), **options)
    return processor.batch_decode(ids, skip_special_tokens=True)


windows: list[np.ndarray] = []
for path in sorted(given.folder.iterdir()):
    windows += windows_of(path) if len(windows) < max(given.batch_sizes) else []
for size in given.batch_sizes:
    batch = [*islice(cycle(windows), size)]
    try:
        transcribe(batch, max_new_tokens=2)
        start = time.perf_counter()
        words = sum(len(text.split()) for text in transcribe(batch))
    except torch.OutOfMemoryError:
        report(peer="transformers", batch_size=size, error="out of memory")
        break
    speed = size * WINDOW / RATE / (time.perf_counter() - start)
    report(peer="transformers", batch_size=size, times_real_time=round(speed), words=words)
