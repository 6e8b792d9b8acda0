"""The only code that the training scripts share: the emulator and the replay buffer."""


class InputError(Exception):
    """A flag, file or folder that the user can put right. Commands print it as one line."""
