import mteb
import pytest
from datasets import Dataset, DatasetDict

PAIRS = {
    "sentence1": ["The kettle is boiling.", "A dog runs on the beach.", "She plays the cello."],
    "sentence2": ["The water in the kettle boils.", "A dog sleeps indoors.", "Rents went up."],
    "score": [5.0, 2.0, 0.0],
}


def test_the_manuals_model_is_evaluated(real, from_the_manual):
    task = mteb.get_task("STSBenchmark")
    task.dataset, task.data_loaded = DatasetDict(test=Dataset.from_dict(PAIRS)), True
    before = real.requests_ever()
    (result,) = mteb.evaluate(from_the_manual("mteb")["model"], task, cache=None, co2_tracker=False)
    assert result.get_score() == pytest.approx(1)
    assert real.requests_ever() > before
