"""The half of `generation.py` that runs in transformers' own environment."""

import ast
import gzip
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def search(model, decode, every, inputs, **options):
    out = model.generate(inputs, return_dict_in_generate=True, output_scores=True, **options)
    ids = out.sequences[0, 1:].tolist()
    best_two = torch.cat(out.scores).topk(2).values
    return {
        "ids": ids,
        "text": decode(ids, skip_special_tokens=True),
        # How far each chosen logit was above the next best.
        "margins": rounded(best_two[:, 0] - best_two[:, 1]),
        "hidden": rounded(model.get_encoder()(inputs).last_hidden_state[0, ::every, ::every]),
    }


def rounded(tensor):
    return tensor.double().numpy().round(5).tolist()


def of_texts(name, prompts, every):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    for text, most in prompts:
        ids = tokenizer(text, truncation=True, return_tensors="pt").input_ids
        found = search(model, tokenizer.decode, every, ids, max_new_tokens=most)
        yield {"input_ids": ids[0].tolist(), **found}


def of_clips(name, cases, clips, every):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    for clip, language in cases:
        samples = np.float32(clips[clip] / 32768)
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        found = search(
            model, processor.decode, every, features, language=language, task="transcribe"
        )
        yield {"features": rounded(features[0, ::7, :600:every]), **found}


def timed(name, cases, clips):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    for clip, language, translate in cases:
        samples = np.float32(clips[clip] / 32768)
        given = processor(
            samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True
        )
        options = {"language": language, "task": "translate" if translate else "transcribe"}
        out = model.generate(**given, **options, return_timestamps=True, return_segments=True)
        yield [
            [
                float(x["start"]),
                float(x["end"]),
                processor.decode(x["tokens"], skip_special_tokens=True).strip(),
            ]
            for x in out["segments"][0]
        ]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    cases, clips, every = ast.literal_eval(sys.argv[1]), np.load(sys.argv[2]), int(sys.argv[3])
    answers = {name: list(of_texts(name, cases["prompts"], every)) for name in cases["texts"]}
    answers[cases["audio"]] = list(of_clips(cases["audio"], cases["clips"], clips, every))
    answers["timed"] = list(timed(cases["audio"], cases["timed"], clips))
    packed = gzip.compress(json.dumps(answers).encode(), mtime=0)
    Path(sys.argv[4], "generation.json.gz").write_bytes(packed)
