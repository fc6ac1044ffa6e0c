// The product's decode and append kernels, compiled for the host.
#include "cuda/device.h"

// After the emulator's declarations.
#include "cuda/decode/append.cu"
#include "cuda/decode/decode.cu"

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

void set_multiprocessors(int count) { emulator::multiprocessors = count; }
