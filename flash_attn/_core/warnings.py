"""The warnings that both front ends give."""


class FallbackWarning(UserWarning):
    """A call on an accelerator runs on another backend than the device's first choice."""
