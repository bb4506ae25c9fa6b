"""Models whose speed does not depend on the machine, because they sleep."""

import time


class Batchable:
    """20 ms a batch and 0.2 ms an input: 50 requests/s one by one, and 690/s in sixteens."""

    def predict(self, inputs):
        time.sleep(0.020 + 0.0002 * len(inputs))
        return inputs


class Unloadable(Batchable):
    def __init__(self):
        raise RuntimeError("The weights are corrupt.")
