# Defines flash_cuda, the NVIDIA implementation of csrc/core/api.h.

# Each source gets its own -gencode flags below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

# Without a Hopper target the generator is still run, for its empty registry of kernels.
set(generated "${PROJECT_BINARY_DIR}/generated")
set(only "${FLASH_KERNELS}")
if(NOT "sm_90a" IN_LIST FLASH_CUDA_ARCHS)
  set(only "^$")
endif()
file(MAKE_DIRECTORY "${generated}")
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import pathlib, sys
from build_tools.sm90_kernels import generate
print(*generate(pathlib.Path(sys.argv[1]), sys.argv[2]), sep=";", end="")
]] "${generated}" "${only}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_VARIABLE generated_sources
  COMMAND_ERROR_IS_FATAL ANY)
set(sm90_sources ${generated_sources})
list(FILTER sm90_sources INCLUDE REGEX "\\.cu$")

file(GLOB host_sources CONFIGURE_DEPENDS "${csrc}/cuda/*.cpp" "${csrc}/cuda/sm90/*.cpp")
file(GLOB portable_sources CONFIGURE_DEPENDS "${csrc}/cuda/*.cu" "${csrc}/cuda/decode/*.cu")

set(every_target "")
foreach(code IN LISTS FLASH_CUDA_ARCHS)
  string(REPLACE "sm_" "compute_" virtual "${code}")
  list(APPEND every_target "-gencode=arch=${virtual},code=${code}")
endforeach()
set_property(SOURCE ${portable_sources} PROPERTY COMPILE_OPTIONS ${every_target})
set_property(SOURCE ${sm90_sources} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)

# No fast math, and no relocatable device code, under which ptxas ignores setmaxnreg.
add_library(flash_cuda STATIC ${generated_sources} ${portable_sources} ${host_sources})
target_compile_options(flash_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>
                                          $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
target_include_directories(flash_cuda PUBLIC "${csrc}" "${generated}")
target_include_directories(flash_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
if(FLASH_TRAP_ON_DEADLOCK)
  target_compile_definitions(flash_cuda PRIVATE FLASH_TRAP_ON_DEADLOCK)
endif()

# What build_tools/audit.py reads.
set_property(
  TARGET flash_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  "${Python_EXECUTABLE}" -I "${CMAKE_CURRENT_LIST_DIR}/keep_log.py" ${CMAKE_CUDA_COMPILER_LAUNCHER})
file(GENERATE OUTPUT cuda_objects.txt CONTENT "$<TARGET_OBJECTS:flash_cuda>")
