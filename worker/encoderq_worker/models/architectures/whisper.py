"""Whisper. Its encoder takes windows of 30 seconds."""

from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from encoderq.audio import SAMPLE_RATE, Samples
from encoderq_kernels.decoder_reference import FFT_SAMPLES, HOP_SAMPLES, log_mel
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.architectures.base import EncoderDecoder
from encoderq_worker.models.stacks import (
    AudioFrontend,
    Block,
    GenerationConfig,
    LinearWeights,
    NormWeights,
    Stack,
    Stacks,
    Sublayer,
    TimeRules,
)
from encoderq_worker.models.weights import Weight

TIME_STEP_S = 0.02
_EPS = 1e-5
_TEXT, _FIRST_TEXT, _LANGUAGE = range(3)
_TIMED = range(3, 7)


class Whisper(EncoderDecoder):
    prefix = "model."
    tokenizer = "TokenizersBackend"
    heeds_tokenizer_class = False
    fixed = {"activation_function": "gelu", "scale_embedding": False}  # noqa: RUF012 (as in T5)
    tasks = ("transcribe", "encode")

    @property
    def positions(self) -> int:
        return int(self.config["max_source_positions"])

    @property
    def feature_shape(self) -> tuple[int, int]:
        """A window's mels and frames."""
        return int(self.config["num_mel_bins"]), 2 * self.positions

    @property
    def window_samples(self) -> int:
        return self.feature_shape[1] * HOP_SAMPLES

    def features_from(self, samples: Samples, start: int) -> NDArray[np.float32]:
        """A window's features from a sample on. Whisper's own code fills them up with zeros."""
        mels, frames = self.feature_shape
        features = np.zeros((2 * frames, mels), np.float32)
        log_mel(samples, _mel_filters(mels), features[:frames])
        return features[start // HOP_SAMPLES :][:frames].copy()

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language's code. Empty for a model that knows only English."""
        if "no_timestamps_token_id" not in self.generation:
            raise ModelError(
                "Whisper needs a generation_config.json that names its special tokens; copy the "
                "one of the model that this was tuned from"
            )
        if not self.generation.get("is_multilingual"):
            return {}
        return {name.strip("<|>"): token for name, token in self.generation["lang_to_id"].items()}

    def prompt(self, *, timestamps: bool = False, translate: bool = False) -> list[int]:
        """What follows the start token, and the language's if the model has one."""
        settings = self.generation
        ending = [] if timestamps else [settings["no_timestamps_token_id"]]
        if not self.languages:
            return ending
        return [settings["task_to_id"]["translate" if translate else "transcribe"], *ending]

    @property
    def first_time_id(self) -> int:
        """The token of the time 0. Each one after it is `TIME_STEP_S` later."""
        return int(self.generation["no_timestamps_token_id"]) + 1

    @cached_property
    def search(self) -> GenerationConfig:
        settings, first_text = self.generation, bool(self.languages) + len(self.prompt())
        end, times = int(settings["eos_token_id"]), TimeRules(self.first_time_id, *_TIMED)
        allowed = np.ones((_TIMED.stop, self.config["vocab_size"]), np.bool_)
        allowed[:, settings.get("suppress_tokens") or []] = False
        allowed[_FIRST_TEXT, settings.get("begin_suppress_tokens") or []] = False
        allowed[_TIMED, settings["no_timestamps_token_id"]] = False
        allowed[times.opening, : times.first_id] = False
        if (latest := settings.get("max_initial_timestamp_index")) is not None:
            allowed[times.opening, times.first_id + latest + 1 :] = False
        allowed[times.text, times.first_id :] = allowed[times.time, :end] = False
        rules = np.full(self.config["max_target_positions"], _TEXT, np.int32)
        rules[first_text] = _FIRST_TEXT
        if self.languages:
            allowed[_LANGUAGE] = False
            allowed[_LANGUAGE, list(self.languages.values())] = True
            rules[0] = _LANGUAGE
        return GenerationConfig(
            start_id=int(settings["decoder_start_token_id"]),
            end_id=end,
            allowed=allowed,
            rules=rules,
            # The token that says that there is no speech.
            watched_id=settings["no_timestamps_token_id"] - 1,
            time_rules=times,
        )

    def stacks(self) -> Stacks:
        shape, mels = (self.config["vocab_size"], self.width), self.feature_shape[0]
        is_tied = self.config.get("tie_word_embeddings", True)
        encoder = self._stack("encoder", self.positions)
        return Stacks(
            encoder=encoder.as_encoder(np.asarray(encoder.positions)),
            token_embeddings=self.weights.matrix("decoder.embed_tokens.weight", *shape),
            decoder=self._stack("decoder", self.search.positions),
            head=None if is_tied else self.weights.matrix("proj_out.weight", *shape),
            audio_frontend=AudioFrontend(
                _mel_filters(mels),
                self._convolution("encoder.conv1", mels),
                self._convolution("encoder.conv2", self.width),
            ),
        )

    def _stack(self, side: str, positions: int) -> Stack:
        layers = range(self.config[f"{side}_layers"])
        return Stack(
            tuple(self._block(f"{side}.layers.{n}", side) for n in layers),
            self._norm(f"{side}.layer_norm"),
            self.config[f"{side}_attention_heads"],
            "gelu",
            positions=self.weights.get(f"{side}.embed_positions.weight", positions, self.width),
        )

    def _block(self, name: str, side: str) -> Block:
        inner = self.config[f"{side}_ffn_dim"]
        feed_forward = Sublayer(
            self._norm(f"{name}.final_layer_norm"),
            LinearWeights(*self.weights.linear(f"{name}.fc1", inner, self.width)),
            LinearWeights(*self.weights.linear(f"{name}.fc2", self.width, inner)),
        )
        own = self._attention(f"{name}.self_attn", "qkv")
        if side == "encoder":
            return Block(own, feed_forward)
        cross = f"{name}.encoder_attn"
        return Block(own, feed_forward, self._attention(cross, "q"), self._joined(cross, "kv"))

    def _attention(self, name: str, parts: str) -> Sublayer:
        norm = self._norm(f"{name}_layer_norm")
        return Sublayer(norm, self._joined(name, parts), self._joined(name, ["out"]))

    def _joined(self, name: str, parts: str | list[str]) -> LinearWeights:
        names = [f"{name}.{part}_proj" for part in parts]
        weight, _ = self.weights.joined(dict.fromkeys(names, self.width), self.width, bias=False)
        biases = [self.weights.bias(x, self.width, not x.endswith("k_proj")) for x in names]
        return LinearWeights(weight, np.concatenate(biases))

    def _norm(self, name: str) -> NormWeights:
        return NormWeights(*self.weights.affine(name, self.width), _EPS)

    def _convolution(self, name: str, channels: int) -> LinearWeights:
        weight, bias = self.weights.affine(name, self.width, channels, 3)
        return LinearWeights(weight.transpose(0, 2, 1).reshape(self.width, -1), bias)


@cache
def _mel_filters(mels: int) -> Weight:
    """Mel filters, `[frequencies, mels]`: triangles of equal area on Slaney's scale."""
    bend, step = 15, np.log(6.4) / 27
    scale = np.linspace(0, bend + np.log(SAMPLE_RATE / 2000) / step, mels + 2)
    edges = 1000 * np.where(scale < bend, scale / bend, np.exp((scale - bend) * step))
    hertz = np.fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    return np.stack(triangles, axis=1, dtype=np.float32)
