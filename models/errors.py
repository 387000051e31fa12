"""The errors that roamcast raises for its users to put right."""


class RoamcastError(Exception):
    """Something the user can put right. The message is one line, and says how."""
