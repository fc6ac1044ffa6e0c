"""How the build says that it cannot go on. Internal."""


class BuildError(Exception):
    """The message names the cause and the remedy."""
