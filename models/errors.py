"""The errors that roamcast raises for its users to put right."""


class RoamcastError(Exception):
    """Reports a problem that the user can put right, in one line that says how."""


class BadRequest(RoamcastError):
    """Refuses a question that has no answer. Nothing has failed, and no state has changed."""


class ModelError(RoamcastError):
    """Reports that a model cannot be loaded, raised an exception, or gave an invalid answer."""


class UnknownPlace(BadRequest):
    """A place was asked for that is none of the user's."""
