"""What both front ends ask of a call before they give it to cuDNN."""

# Earlier ones have a fault at lengths that are no multiple of 128, so PyTorch avoids them too.
OLDEST_VERSION = 91501
# So few queries fill a GPU only if their keys are split, which our own kernels do.
DECODING_ROWS = 16
