"""Has the reference libraries save a tiny model of every architecture, head and folder layout.

    python save_tiny_models.py OUT.json TOKEN...

`record.py` runs it. Of each folder it keeps the JSON files, and the tensors' names and shapes;
`write_saved_model` fills those with seeded numbers.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import (
    CrossEncoder,
    MultiVectorEncoder,
    SentenceTransformer,
    SparseEncoder,
)
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from tokenizers import Tokenizer, pre_tokenizers, trainers
from torch import nn

WIDTH, LIMIT = 64, 160
SIZES = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": LIMIT, "pad_token_id": 0}
SETTINGS = {
    "bert": SIZES,
    "distilbert": {
        "dim": WIDTH,
        "hidden_dim": 128,
        "n_layers": 2,
        "n_heads": 1,
        "max_position_embeddings": LIMIT,
    },
    # "[UNK]" stands for the padding token, so that many texts hold some.
    "roberta": SIZES | {"pad_token_id": 1, "max_position_embeddings": LIMIT + 2},
    "xlm-roberta": SIZES | {"pad_token_id": 1, "max_position_embeddings": LIMIT + 2},
    "mpnet": SIZES | {"max_position_embeddings": LIMIT + 2},
    "modernbert": SIZES | {"num_hidden_layers": 4, "local_attention": 24},
    "gte": SIZES | {"type_vocab_size": 2},
}
GROUPED = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
GROUPED |= {"rms_norm_eps": 0.01, "pad_token_id": None}
# These have no heads but for classifying texts. Each has the tokenizer class that it is known by.
LATER = {
    "nomic_bert": ("BertTokenizer", SIZES),
    "llama": ("LlamaTokenizer", GROUPED),
    "mistral": ("LlamaTokenizer", GROUPED | {"sliding_window": 70}),
    "qwen2": ("Qwen2Tokenizer", GROUPED),
    "qwen3": ("Qwen2Tokenizer", GROUPED | {"head_dim": 128}),
    "gemma3_text": (
        "GemmaTokenizer",
        GROUPED
        | {"num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 200}
        | {"sliding_window": 40, "num_hidden_layers": 3, "sliding_window_pattern": 2},
    ),
}
CORPUS = [
    "Where does the night train leave from? Here, at seven, and yes, it has no dining car.",
    "The keeper logged every ship that passed, the weather at dawn, and the oil that remained.",
    "yes",
    "no",
]
CHAT = """{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\
{% endfor %}"""
JUDGE = """{% set said = messages | selectattr("role", "eq", "system") | list %}
<|im_start|>Task: {{ said[0].content if said else "find the answer" }}
Q: {{ (messages | selectattr("role", "eq", "query") | first).content }}
D: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|im_end|>
{% if add_generation_prompt %}
<|im_start|>Verdict:
{% endif %}
"""
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "PLAIN", "S-TWO-PART"]))
HEADS = {
    "classifier": (transformers.AutoModelForSequenceClassification, {"num_labels": 3}),
    "tagger": (transformers.AutoModelForTokenClassification, {"id2label": TAGS}),
    "masked": (transformers.AutoModelForMaskedLM, {}),
    "causal": (transformers.AutoModelForCausalLM, {}),
    "bare": (transformers.AutoModel, {}),
}
TOKENS = {"module_input_name": "token_embeddings"}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)


class Saver:
    def __init__(self, root, vocabulary):
        self.root = root
        self.vocab = {token: number for number, token in enumerate(vocabulary)}

    def checkpoint(self, name, kind, head, lower=True, tokenizer=None, **settings):
        auto, more = HEADS[head]
        if tokenizer is None:
            tokenizer = transformers.BertTokenizer(self.vocab, lower, model_max_length=LIMIT)
        if kind in ("distilbert", "mpnet", "modernbert"):
            tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
        sizes = SETTINGS.get(kind) or LATER[kind][1]
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), **sizes | more | settings
        )
        auto.from_config(config).save_pretrained(self.root / name)
        tokenizer.save_pretrained(self.root / name)
        return str(self.root / name)

    def decoder(self, name, kind, head, template=None, ends=False, limit=LIMIT, **settings):
        """A checkpoint of a Llama or a relative. With `ends`, its tokenizer adds an end token."""
        tokenizer = byte_pairs(LATER[kind][0], add_eos_token=ends, model_max_length=limit)
        tokenizer.chat_template = template
        if head == "classifier":
            settings["pad_token_id"] = tokenizer.eos_token_id
        settings["max_position_embeddings"] = limit
        return self.checkpoint(name, kind, head, tokenizer=tokenizer, **settings)

    def decoders(self):
        def rope(kind, **settings):
            return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}

        def embedder(name, kind, pooling, *layers, **settings):
            body = Transformer(self.decoder(f"_{name}", kind, "bare", ends=True, **settings))
            modules = [body, Pooling(WIDTH, pooling), *layers, Normalize()]
            prompts = {"query": "Task: search\nQuery:", "document": ""}
            self.save(name, SentenceTransformer(modules=modules, prompts=prompts))

        stretched = {"factor": 4.0, "original_max_position_embeddings": 40}
        llama3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **stretched)
        biases = {"attention_bias": True, "mlp_bias": True}
        self.decoder("llama-classifier", "llama", "classifier", ends=True, **llama3, **biases)
        self.decoder("llama-chat", "llama", "causal", CHAT, **rope("linear", factor=3.0))
        embedder("mistral", "mistral", "lasttoken")
        windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
        self.decoder("qwen2-yarn", "qwen2", "causal", **rope("yarn", **stretched), **windows)
        embedder(
            "qwen2-two-way",
            "qwen2",
            "mean",
            is_causal=False,
            **windows,
            **rope("dynamic", factor=2.0),
        )
        embedder("qwen3-embedding", "qwen3", "lasttoken")
        embedder(
            "qwen3-long",
            "qwen3",
            "lasttoken",
            limit=32768,
            num_attention_heads=2,
            num_key_value_heads=1,
        )
        self.decoder("qwen3-classifier", "qwen3", "classifier", num_labels=1)
        self.decoder("qwen3-plain-reranker", "qwen3", "causal", JUDGE)
        judge = self.decoder("_judge", "qwen3", "causal", JUDGE, tie_word_embeddings=True)
        model = CrossEncoder(judge, prompts={"query": "find a recipe"}, default_prompt_name="query")
        model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        self.save("qwen3-reranker", model)
        linear = {"bias": False, "activation_function": nn.Identity()}
        dense = Dense(WIDTH, 256, **linear), Dense(256, WIDTH, **linear)
        embedder(
            "gemma-overflowing", "gemma3_text", "mean", *dense, use_bidirectional_attention=True
        )
        scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        self.decoder("gemma-classifier", "gemma3_text", "classifier", **scaling)
        self.checkpoint("nomic-classifier", "nomic_bert", "classifier", num_labels=1)
        body = Transformer(self.checkpoint("_nomic", "nomic_bert", "bare"))
        self.save("nomic", SentenceTransformer(modules=[body, Pooling(WIDTH, "mean")]))
        # What `ntk` with a factor of 8 and a base of 500 comes to, for heads of 32.
        ntk = rope("linear", factor=8 ** (1 / 16), rope_theta=4000.0)
        body = Transformer(self.checkpoint("_gte", "gte", "bare", type_vocab_size=0, **ntk))
        self.save("gte", SentenceTransformer(modules=[body, Pooling(WIDTH, "cls")]))

    def late_interaction(self):
        def on_tokens(*sizes, **settings):
            return Dense(*sizes, activation_function=nn.Identity(), **TOKENS, **settings)

        prompts = {"query": "[MASK] ", "document": "say: "}
        expansion = {"strategy": "fixed", "length": 32}
        body = self.checkpoint("_colbert", "bert", "bare")
        body = Transformer(body, document_length=100, query_expansion=expansion)
        modules = [body, on_tokens(WIDTH, 20), MultiVectorMask([",", "?"]), Normalize(**TOKENS)]
        self.save("colbert", MultiVectorEncoder(modules=modules, prompts=prompts))

        expansion = {"strategy": "min", "length": 12, "attend": True, "token": "[PAD]"}
        body = self.checkpoint("_other", "modernbert", "bare")
        body = Transformer(body, query_length=70, query_expansion=expansion)
        mask = MultiVectorMask(["a", "?"], skiplist_tasks=["query", "document"])
        modules = [body, on_tokens(WIDTH, 48, use_residual=True), on_tokens(48, 24), mask]
        others = {"truncate_dim": 16, "similarity_fn_name": "meanmaxsim"}
        self.save("colbert-other", MultiVectorEncoder(modules=modules, **others))

        body = Transformer(self.checkpoint("_pylate", "bert", "bare"), max_seq_length=59)
        dense = Dense(WIDTH, 16, bias=False, activation_function=nn.Identity())
        self.save("pylate", SentenceTransformer(modules=[body, dense]))
        modules = json.loads((self.root / "pylate/modules.json").read_text())
        modules[1]["type"] = "pylate.models.Dense.Dense"
        sizes = {"in_features": WIDTH, "out_features": 16, "bias": False}
        self.write("pylate/modules.json", modules)
        self.write(
            "pylate/1_Dense/config.json", sizes | {"activation_function": "torch.nn.Identity"}
        )
        self.write(
            "pylate/config_sentence_transformers.json",
            {"model_type": "ColBERT", "query_prefix": "##q", "document_prefix": "##d "}
            | {"query_length": 24, "document_length": 60, "attend_to_expansion_tokens": False},
        )

        folder = Path(self.checkpoint("stanford", "bert", "bare"))
        tensors = {f"bert.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
        head = {"linear.weight": np.zeros((16, WIDTH), np.float32)}
        save_file(tensors | head, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        self.write("stanford/config.json", config | {"architectures": ["HF_ColBERT"]})
        markers = {"query_token_id": "##q", "doc_token_id": "##d"}
        self.write("stanford/artifact.metadata", markers | {"query_maxlen": 20, "doc_maxlen": 90})

    def write(self, name, content):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(json.dumps(content))

    def checkpoints(self):
        for kind in SETTINGS:
            for head in ("classifier", "tagger", "masked"):
                self.checkpoint(f"{kind}-{head}", kind, head)
        self.checkpoint("one-label", "roberta", "classifier", num_labels=1)
        self.checkpoint(
            "multi-label", "bert", "classifier", problem_type="multi_label_classification"
        )
        self.checkpoint("regression", "bert", "classifier", problem_type="regression")
        self.checkpoint("untied", "distilbert", "masked", tie_word_embeddings=False)
        other = {"classifier_pooling": "mean", "classifier_activation": "silu", "num_labels": 1}
        self.checkpoint(
            "with-biases", "modernbert", "classifier", num_attention_heads=1, **BIASES | other
        )

    def folders(self):
        def body(name, head="bare", task="feature-extraction", **settings):
            return Transformer(
                self.checkpoint(f"_{name}", "bert", head, **settings), transformer_task=task
            )

        prompts = {
            "prompts": {"query": "ask: ", "document": "say: "},
            "default_prompt_name": "query",
        }
        modules = [
            body("a"),
            Pooling(WIDTH, Pooling.POOLING_MODES, include_prompt=False),
            Dense(6 * WIDTH, 50),
            Dropout(),
            LayerNorm(50),
            Dense(50, 36, activation_function=nn.Sigmoid(), use_residual=True),
            Dense(36, 36, bias=False, activation_function=nn.GELU(), use_residual=True),
            Normalize(),
        ]
        self.save("every-module", SentenceTransformer(modules=modules, truncate_dim=30, **prompts))
        modules = [body("b", "masked", "fill-mask"), SpladePooling("sum", "log1p_relu")]
        self.save("splade", SparseEncoder(modules=modules, **prompts))
        modules = [body("e", "masked", "fill-mask"), SpladePooling("max")]
        self.save("splade-capped", SparseEncoder(modules=modules, max_active_dims=16))
        model = SentenceTransformer(modules=[body("f"), Pooling(WIDTH, "mean"), Normalize()])
        for module in (Dense(WIDTH, 50), Normalize(), Dense(50, 20)):
            model.append(module)
        self.save("dense-after-normalize", model)
        one_label = self.checkpoint("_c", "bert", "classifier", num_labels=1)
        self.save("cross-encoder", CrossEncoder(one_label, activation_fn=nn.Identity(), **prompts))
        score = Dense(WIDTH, 1, activation_function=nn.Identity(), module_output_name="scores")
        modules = [body("d"), Pooling(WIDTH, "cls"), LayerNorm(WIDTH), score]
        self.save("cross-encoder-modules", CrossEncoder(modules=modules))

    def old_layout(self):
        """As sentence-transformers 0.3 wrote it."""
        self.checkpoint("old-layout/0_Transformer", "distilbert", "bare", lower=False)
        flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
        for name, content in {
            "modules.json": [
                {
                    "idx": n,
                    "name": str(n),
                    "path": f"{n}_{kind}",
                    "type": f"sentence_transformers.models.{kind}",
                }
                for n, kind in enumerate(["Transformer", "Pooling"])
            ],
            "0_Transformer/sentence_distilbert_config.json": {
                "max_seq_length": 20,
                "do_lower_case": True,
            },
            "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, **flags},
        }.items():
            self.write(f"old-layout/{name}", content)

    def save(self, name, model):
        model.save(str(self.root / name), create_model_card=False)


def byte_pairs(kind, **settings):
    """A tokenizer of this class, with a vocabulary that is learnt from `CORPUS`."""
    is_qwen = kind == "Qwen2Tokenizer"
    empty = getattr(transformers, kind)()
    learner = Tokenizer.from_str(empty.backend_tokenizer.to_str())
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_qwen else []
    fallback = [] if is_qwen else [f"<0x{byte:02X}>" for byte in range(256)]
    chat = ["<|im_start|>", "<|im_end|>"] if is_qwen else []
    special = [*empty.all_special_tokens, *chat, *fallback]
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=special, initial_alphabet=alphabet)
    learner.train_from_iterator(CORPUS + 20 * CORPUS[2:], trainer)
    model = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    more = {"add_bos_token": not is_qwen, "extra_special_tokens": chat}
    more["pad_token"] = empty.pad_token or empty.eos_token
    return getattr(transformers, kind)(vocab=model["vocab"], merges=merges, **more, **settings)


def describe(folder):
    files = {}
    for path in sorted(folder.rglob("*.*")):
        if path.suffix in (".jinja", ".metadata"):
            files[str(path.relative_to(folder))] = path.read_text()
        elif path.suffix == ".json":
            files[str(path.relative_to(folder))] = json.loads(path.read_text())
        elif path.suffix == ".safetensors":
            files[str(path.relative_to(folder))] = {k: v.shape for k, v in load_file(path).items()}
    return files


def main(out, *vocabulary):
    with tempfile.TemporaryDirectory() as scratch:
        saver = Saver(Path(scratch), vocabulary)
        saver.checkpoints()
        saver.folders()
        saver.old_layout()
        saver.decoders()
        saver.late_interaction()
        kept = sorted(Path(scratch).glob("[!_]*"))
        Path(out).write_text(json.dumps({folder.name: describe(folder) for folder in kept}))


if __name__ == "__main__":
    main(*sys.argv[1:])
