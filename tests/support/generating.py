"""A generation executor with a real back end and no queue, stepped by hand on a test's clock."""

import json
import math
import string
from functools import cache

import numpy as np
from safetensors.numpy import save_file

from encoderq_worker import ModelSpec, WorkerConfig
from encoderq_worker.backends.select import find_gpu, open_decoder
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.core import EngineCore
from encoderq_worker.engine.generation.executor import GenerationExecutor
from encoderq_worker.frontend.protocols.base import read_params
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.sequences import Sequences
from tests.support.engine import Driver


@cache
def _opened(model, **settings):
    spec, config = ModelSpec.load(model), WorkerConfig(**settings)
    tokenizer = Tokenizer(spec)
    return spec, config, tokenizer, open_decoder(spec, tokenizer, config, find_gpu(config))


class Rig(Driver):
    """It stands between the executor and the back end too, to note each step."""

    def __init__(self, model, backend="cpu", activity=None, **settings):
        self.spec, self.config, self.tokenizer, self.real = _opened(
            model, backend=backend, **settings
        )
        self.now, self.steps = 0.0, []
        capacity = CapacityScheduler(2 * self.real.max_batch_size, 1 << 30)
        executor = GenerationExecutor(self, capacity, lambda: self.now, activity)
        self.drive(executor, EngineCore(self.real, 0, activity).info)
        self.real.give_way = lambda: None  # it would wait for the test's clock

    @property
    def free_slots(self):
        return len(self.executor._scheduler.free)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def forward_async(self, step):
        self.steps.append(step)
        self.real.forward_async(step)

    def submit(self, task="generate", lane="live", allotted=math.inf, **fields):
        request = self.new_request(lane, allotted)
        read_params(request, {"task": task, **fields}, self.spec, self.config)
        params, place = request.params, (request.key, lane, request.deadline)
        sequences = Sequences.join(list(params.tokenize(self.tokenizer)))
        self.client.submit([(request, params.engine_request(sequences, self.tokenizer, *place))])
        return request

    def finish(self, *requests):
        while any(not request.has_ended for request in requests):
            self.step()

    def run(self, task="generate", **fields):
        self.finish(request := self.submit(task, **fields))
        assert not request.failure, request.failure
        return request


def ids_of(request):
    return [each.ids for each in request.output.in_order()]


def write_tiny_t5(folder, gain=1.0):
    """It never chooses its end token, and gives NaN for "z". `gain` scales its feed-forwards."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    width, rng, tensors = 64, np.random.default_rng(0), {}

    def add(name, *shape, mean=0.0, spread=0.15):
        tensors[f"{name}.weight"] = np.float32(rng.normal(mean, spread, shape))

    add("shared", len(pieces), width, spread=3)
    add("lm_head", len(pieces), width)
    tensors["shared.weight"][-1] = np.nan
    tensors["lm_head.weight"][[1, -1]] = 0
    for side, kinds in (("encoder", ["Self"]), ("decoder", ["Self", "EncDec"])):
        add(f"{side}.final_layer_norm", width, mean=1)
        add(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias", 32, 2, spread=2)
        for block in (f"{side}.block.0.layer", f"{side}.block.1.layer"):
            for number, kind in enumerate(kinds):
                for part in "qkvo":
                    add(f"{block}.{number}.{kind}Attention.{part}", width, width, spread=0.1)
            for number in range(len(kinds) + 1):
                add(f"{block}.{number}.layer_norm", width, mean=1)
            for part in ("wi_0", "wi_1", "wo"):
                add(f"{block}.{len(kinds)}.DenseReluDense.{part}", width, width, spread=0.15 * gain)
    sizes = {"d_model": width, "d_ff": width, "d_kv": 32, "num_heads": 2, "num_layers": 2}
    config = {"model_type": "t5", "vocab_size": len(pieces), "feed_forward_proj": "gated-gelu"}
    ending = {"id": "</s>", "ids": [1], "tokens": ["</s>"]}
    text = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}]
    tokenizer = {
        "normalizer": None,
        "model": {"vocab": [[piece, -1.0] for piece in pieces]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": text,
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 0}}, text[1]],
            "special_tokens": {"</s>": ending},
        },
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
