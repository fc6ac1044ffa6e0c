// The same for sm90. It is a unit of its own, since the launchers' private names are alike.
#include "cuda/common/device.h"

// After the emulator's declarations.
#include "cuda/bias/sm90_gradient.cu"
#include "cuda/sm90/fp8/prepass.cu"
#include "cuda/sm90/launch.cpp"
#include "cuda/sm90/split/launch.cpp"
#include "cuda/sm90/split/list.cu"
#include "cuda/sm90/split/merge.cu"
#include "cuda/sm90/tensor_maps.cpp"
#include "cuda/sm90/wide/launch.cpp"
