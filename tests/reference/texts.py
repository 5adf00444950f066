"""The texts whose reference outputs are recorded."""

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
    "x" * 150,
    PARAGRAPH,
    "word " * 254,
    "word " * 255,
    PARAGRAPH * 20,
    "!" * 5000,
    " " * 9000 + "words after a long gap",
]
