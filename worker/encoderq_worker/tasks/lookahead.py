"""The field `lookahead`."""

from encoderq_kernels.decoder_twins import MAX_FED
from encoderq_worker.backends.decoder.base import Lookahead
from encoderq_worker.errors import invalid
from encoderq_worker.tasks.fields import Fields, as_whole


def read_lookahead(fields: Fields) -> Lookahead | bool | None:
    if (value := fields.take("lookahead")) is None or isinstance(value, bool):
        return value
    numbers = list(map(as_whole, value)) if isinstance(value, list) and len(value) == 3 else [None]
    if None in numbers:
        raise invalid("lookahead must be true, false or three whole numbers [W, N, G]")
    shape = Lookahead._make(numbers)
    # As in TensorRT-LLM, these are plain decoding.
    if shape == (1, 1, 0):
        return False
    if shape.window < 1 or shape.ngram < 2 or shape.guesses < 1 or shape.most_fed > MAX_FED:
        raise invalid(
            "lookahead [W, N, G] needs W and G of 1 or more, N of 2 or more, and (W + G)(N - 1) "
            f"of at most {MAX_FED}"
        )
    return shape
