// The product's host code and helper kernels, compiled for the host.
#include "cuda/common/device.h"

// After the emulator's declarations.
#include "cuda/api.cpp"
#include "cuda/bias/gradient.cu"
#include "cuda/bias/masks.cu"
#include "cuda/decode/append.cu"
#include "cuda/decode/launch.cu"
#include "cuda/helpers/gradient_helpers.cu"
#include "cuda/helpers/residues.cu"
#include "cuda/helpers/schedule_setup.cu"
#include "cuda/host/backward_passes.cpp"
#include "cuda/host/call.cpp"
#include "cuda/host/key_parts.cpp"
#include "cuda/host/router.cpp"
#include "cuda/host/short_route.cpp"
#include "cuda/short/launch.cu"
#include "cuda/sm80/launch.cpp"
