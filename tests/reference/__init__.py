from pathlib import Path

import numpy as np


def recorded(model_id):
    with np.load(Path(__file__).with_name(f"{model_id.rpartition('/')[2]}.npz")) as arrays:
        return dict(arrays)
