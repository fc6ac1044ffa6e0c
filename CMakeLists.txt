# Builds flash_attn._C_cuda and flash_attn._C_hip. build_tools/cmake.py gives every setting.
cmake_minimum_required(VERSION 3.25.2)
project(flash_attn LANGUAGES CXX)

set(FLASH_CUDA_ARCHS "" CACHE STRING "NVIDIA targets, such as sm_80;sm_90a;compute_80")
set(FLASH_SM80_ARCHS "" CACHE STRING "Those of them that get the sm80 kernels")
set(FLASH_HIP_ARCHS "" CACHE STRING "AMD targets, such as gfx942;gfx950")
set(FLASH_KERNELS "" CACHE STRING "Compile only the attention kernels whose names match")
set(FLASH_SOURCES "${PROJECT_SOURCE_DIR}/csrc" CACHE PATH "csrc/, or a changed copy of it")
set(FLASH_PYBIND11_INCLUDE "" CACHE PATH "The folder that holds pybind11/")
set(FLASH_DLPACK_HEADER "" CACHE FILEPATH "dlpack.h, 1.2 or later")
set(FLASH_XLA_INCLUDE "" CACHE PATH "The folder that holds xla/ffi/, or empty to leave JAX out")
option(FLASH_TRAP_ON_DEADLOCK "Make a CUDA barrier wait that never ends trap" OFF)
option(FLASH_FOR_RACECHECK "Let every lane of a warp arrive at CUDA barriers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Both modules define csrc/core/api.h, and must not see each other's symbols.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

set(csrc "${FLASH_SOURCES}")
# Copied, because its neighbours in torch's tree would shadow our core/ and cuda/.
configure_file("${FLASH_DLPACK_HEADER}" include/dlpack.h COPYONLY)

# The same bindings, linked with one vendor's kernels.
function(flash_add_module name kernels)
  file(GLOB bindings CONFIGURE_DEPENDS "${csrc}/bindings/python*.cpp")
  Python_add_library(${name} MODULE WITH_SOABI ${bindings})
  target_compile_definitions(${name} PRIVATE FLASH_MODULE_NAME=${name})
  target_include_directories(${name} PRIVATE "${csrc}")
  target_include_directories(
    ${name} SYSTEM PRIVATE "${FLASH_PYBIND11_INCLUDE}" "${PROJECT_BINARY_DIR}/include")
  target_link_libraries(${name} PRIVATE ${kernels})
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(FLASH_XLA_INCLUDE)
    file(GLOB handlers CONFIGURE_DEPENDS "${csrc}/bindings/xla*.cpp")
    target_sources(${name} PRIVATE ${handlers})
    target_compile_definitions(${name} PRIVATE FLASH_WITH_XLA)
    target_include_directories(${name} SYSTEM PRIVATE "${FLASH_XLA_INCLUDE}")
  endif()
endfunction()

if(FLASH_CUDA_ARCHS)
  include(build_tools/cuda.cmake)
  flash_add_module(_C_cuda flash_cuda)
  target_compile_definitions(_C_cuda PRIVATE FLASH_FOR_NVIDIA)
endif()

if(FLASH_HIP_ARCHS)
  set(FLASH_HIP_KERNELS "${FLASH_KERNELS}")
  add_subdirectory(csrc/hip)
  flash_add_module(_C_hip flash_hip)
endif()
