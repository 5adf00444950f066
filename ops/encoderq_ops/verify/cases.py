"""The requests that a model is verified with: short, long, over-long, empty and non-Latin texts."""

from typing import Any

from encoderq_worker import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

#: A request's `task` and that task's fields.
Case = dict[str, Any]

QUESTION = "How do I reset my password?"
PARAGRAPH = (
    "The lighthouse keeper logged every ship that passed, the weather at dawn and at dusk, and "
    "the oil that remained; unremarkable entries, until the winter of the electrification. "
)

TEXTS = [
    "a",
    "",
    " \t",
    "\x00",
    "",
    QUESTION,
    "  Leading and trailing space \n",
    "Crème brûlée für Ångström, naïve façade",
    "東京は日本の首都です。",
    "Где ближайшая станция метро?",
    "مرحبا بالعالم",
    "🙂 emoji 👩‍👩‍👧 and a zero\u200bwidth space",
    "[CLS] special [SEP] tokens [MASK] in the text [mask]",
    "<s> other </s> special <pad> tokens <mask> <unk>",
    "x" * 150,
    PARAGRAPH,
    "word " * 254,
    "word " * 255,
    PARAGRAPH * 20,
    "!" * 5000,
    " " * 9000 + "words after a long gap",
]

_WITH_ENTITIES = [
    "Marie Curie left Warsaw for Paris, and the Sorbonne gave her a chair.",
    "\U0001f642 Angela\x00 Merkel \u2603 flew from\tSão Paulo to Zu\u0308rich [UNK] with Lufthansa",
    "東京 is where Sony and the Bank of Japan are. " * 60,
]
_WITH_OPINIONS = ["A warm, funny and beautifully acted film.", "Two hours that I want back."]
_ANSWERS = [
    "Open Settings, choose Account and then Reset password. A link is sent to you by email.",
    "Passwords should be long, and never used twice.",
]
# Each gives one token a repeat. Between them they reach every way in which a pair is cut.
_PAIR_LENGTHS = [(600, 5), (5, 600), (400, 400), (401, 400), (700, 600), (600, 700), (0, 0)]


def cases_for(spec: ModelSpec, texts: list[str] | None = None) -> list[Case]:
    """The cases for a model's tasks, on `texts` if given, and else on our own."""
    cases = [
        {"task": task, **fields}
        for task in spec.tasks
        for fields in (_with_texts(task, texts) if texts else _own(task, spec))
    ]
    if texts or not Tokenizer(spec).template.is_empty:
        return cases
    # The reference cannot run a text of no tokens.
    return [case | {"texts": [text or "a" for text in case["texts"]]} for case in cases]


def _with_texts(task: str, texts: list[str]) -> list[Case]:
    return [{"texts": texts, **({"query": texts[0]} if task == "rerank" else {})}]


def _own(task: str, spec: ModelSpec) -> list[Case]:
    pairs = [["where " * a, "here " * b] for a, b in _PAIR_LENGTHS]
    # With a long limit, none of the others reaches it.
    texts = TEXTS + [PARAGRAPH * (spec.max_tokens // 25)] * (spec.max_tokens > 512)
    prompts = [{"prompt": "query: "}, *({"prompt_name": n} for n, p in spec.prompts.items() if p)]
    match task:
        case "embed":
            return [{"texts": texts}, *({"texts": [QUESTION, ""], **each} for each in prompts)]
        case "embed_sparse":
            return [{"texts": [*TEXTS[:14], PARAGRAPH, PARAGRAPH * 20]}]
        case "embed_tokens":
            # Each token has a vector, so only one text is long.
            few = [*TEXTS[:2], *TEXTS[5:10], TEXTS[12], PARAGRAPH]
            return [{"texts": few}, {"texts": few, "prompt_name": "query"}]
        case "rerank":
            cut = [{"query": first, "texts": [second]} for first, second in pairs]
            asked = {"query": QUESTION, "texts": [*_ANSWERS, PARAGRAPH * 20]}
            instructed = [asked | each for each in prompts] if spec.chat_template else []
            return [{"query": QUESTION, "texts": _ANSWERS + texts}, *cut, *instructed]
        case "classify":
            return [{"texts": [*_WITH_OPINIONS, *texts, [QUESTION, _ANSWERS[0]], pairs[3]]}]
        case "tag":
            return [{"texts": _WITH_ENTITIES + texts}]
    return [{"texts": [QUESTION]}]
