"""The only code that the training scripts share: the replay buffer, and wrappers that play and record."""


class InputError(Exception):
    """A flag, file or folder that the user can put right. Commands print it as one line."""
