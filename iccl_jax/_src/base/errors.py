"""The one exception that means "the user can mend this"."""


class InputError(ValueError):
    """A mistake in an argument, a flag or a file. Its message names the cause and the remedy."""
