"""The constants of the hash in csrc/core/dropout.h, for PyTorch, JAX, Triton and NKI."""

QUERY_AXIS, KEY_AXIS = 0x243F6A88, 0x13198A2E
POSITION_STEP = 0x9E3779B9
# The factors of MurmurHash3's finaliser.
FIRST_MIXER, SECOND_MIXER = 0x85EBCA6B, 0xC2B2AE35
