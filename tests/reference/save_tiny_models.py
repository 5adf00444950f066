"""Has the reference libraries save a tiny model of every architecture, head and folder layout.

    python save_tiny_models.py OUT.json TOKEN...

`record.py` runs it. Of each folder it keeps the JSON files, and the tensors' names and shapes;
`write_saved_model` fills those with seeded numbers.
"""

import json
import sys
import tempfile
from pathlib import Path

import transformers
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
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
}
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "PLAIN", "S-TWO-PART"]))
HEADS = {
    "classifier": (transformers.AutoModelForSequenceClassification, {"num_labels": 3}),
    "tagger": (transformers.AutoModelForTokenClassification, {"id2label": TAGS}),
    "masked": (transformers.AutoModelForMaskedLM, {}),
    "bare": (transformers.AutoModel, {}),
}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)


class Saver:
    def __init__(self, root, vocabulary):
        self.root = root
        self.vocab = {token: number for number, token in enumerate(vocabulary)}

    def checkpoint(self, name, kind, head, lower=True, **settings):
        auto, more = HEADS[head]
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(self.vocab), **SETTINGS[kind] | more | settings
        )
        auto.from_config(config).save_pretrained(self.root / name)
        tokenizer = transformers.BertTokenizer(self.vocab, lower, model_max_length=LIMIT)
        if kind in ("distilbert", "mpnet", "modernbert"):
            tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
        tokenizer.save_pretrained(self.root / name)
        return str(self.root / name)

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
            path = self.root / "old-layout" / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(content))

    def save(self, name, model):
        model.save(str(self.root / name), create_model_card=False)


def describe(folder):
    files = {}
    for path in sorted(folder.rglob("*.*")):
        if path.suffix == ".json":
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
        kept = sorted(Path(scratch).glob("[!_]*"))
        Path(out).write_text(json.dumps({folder.name: describe(folder) for folder in kept}))


if __name__ == "__main__":
    main(*sys.argv[1:])
