"""What transformers' greedy search gives for the encoder-decoders. To record it again:

python -m tests.reference.generation PYTHON_THAT_HAS_TRANSFORMERS
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests import reference

T5, FLAN, WHISPER = "google-t5/t5-small", "google/flan-t5-small", "openai/whisper-tiny"

_HARBOUR = (
    "The harbour of the town was closed on Monday after a storm tore two ferries from their "
    "moorings. Nobody was hurt, but the older of the two ships lost a propeller and will stay in "
    "dry dock until the spring. The council said that buses would take pupils to the mainland "
    "school over the northern bridge, a journey of nearly two hours. Fishermen have asked for a "
    "higher sea wall for eleven years, and the mayor now promises a vote before the summer."
)
_BEES = (
    "We followed forty colonies of honey bees through three winters in an upland valley. Colonies "
    "that stood near hedges lost a third less weight than those in open fields, and their queens "
    "began to lay nine days earlier. Feeding syrup in autumn made no difference that we could "
    "measure. We conclude that shelter from wind matters more than stores of food."
)
#: Each text, and its `max_new_tokens`.
PROMPTS = [
    (f"summarize: {_HARBOUR}", 48),
    (f"summarize: {_BEES}", 48),
    ("translate English to German: The night train leaves the station at seven.", 32),
    ("translate English to French:   It's  cold,\tisn't it ?  \n", 32),
    ("Answer the question. What do bees make?", 16),
    ("The <extra_id_0> sat on the 猫 <extra_id_1>.", 12),
    ("", 8),
    ("summarize: " + f"{_BEES} {_HARBOUR} " * 4, 5),
]
#: Each clip, and the language that is given for it.
CLIPS = [("train", None), ("river", "en"), ("both", None), ("train", "de")]
#: Each clip that is heard with timestamps, its language, and whether it is translated.
TIMED = [("both", None, False), ("train", "de", True), ("full", None, False)]
#: Of the encoder's states, every so many rows and columns are recorded.
EVERY = 37


def clips():
    from tests.support.speech import COAT, RIVER, TRAIN, silence, spoken

    made = {"train": spoken(TRAIN), "river": spoken(RIVER)}
    made["both"] = np.concatenate([made["river"], silence(1), made["train"]])
    # It ends within a sentence, which Whisper leaves open, to hear it again from its start.
    three = [part for each in (TRAIN, COAT, RIVER) for part in (spoken(each), silence(0.6))]
    made["full"] = np.concatenate(4 * three)[: 30 * 16_000]
    return {name: np.int16(np.rint(samples * 32768)) for name, samples in made.items()}


def recorded(model):
    return reference.read("generation")[model]


def main(python):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "clips.npz"), **clips())
        cases = {"texts": [T5, FLAN], "audio": WHISPER, "prompts": PROMPTS, "clips": CLIPS}
        cases = repr(cases | {"timed": TIMED})
        script = Path(__file__).with_name("ask_transformers.py")
        command = [python, "-I", script, cases, path, str(EVERY), reference.HERE]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main(sys.argv[1])
