"""The one exception that means "the user can mend this"."""


class DataWarning(UserWarning):
    """The data break an assumption of the theory, so its numbers may not describe them."""


class InputError(ValueError):
    """A mistake in an argument, a flag or a file. Its message names the cause and the remedy.

    A setting is named in backticks, as in `noise_std` or `header=true`. The command line shows
    those as its flags.
    """
