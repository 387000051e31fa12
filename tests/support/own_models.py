"""Models as users might write them, for the tests that name one on a command line."""

import os

from roamcast import Model, Prediction


class Counting(Model):
    """Reports how many moves it has learned: from everyone in `p_explore`, and per user in `p`."""

    def __init__(self):
        self.moves = 0

    def predict_one(self, context, query):
        if context.here.name == os.environ.get("FAIL_AT"):
            raise ZeroDivisionError("on purpose")
        own_moves = int(context.user_state or 0)
        return Prediction([(context.here, own_moves / 1000)], p_explore=self.moves / 1000)

    def learn_one(self, context, arrival):
        self.moves += 1
        return b"%d" % (int(context.user_state or 0) + 1)

    def dump(self):
        return b"%d" % self.moves

    def load(self, data, version):
        self.moves = int(data)


COUNTING = "tests.support.own_models:Counting"


def moves_in(forecast):
    """Return the two counts in a forecast of `Counting`, given as a dict."""
    return round(1000 * forecast["p_explore"]), round(1000 * forecast["places"][0]["p"])
