# Defines flash_cuda, the NVIDIA implementation of csrc/core/api.h.

# Each source gets its own -gencode flags below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(generated "${PROJECT_BINARY_DIR}/generated")

# Gives `sources` the flags for `targets`, and adds them to `cuda_sources`.
function(flash_compile_for targets sources)
  foreach(code IN LISTS targets)
    string(REPLACE "sm_" "compute_" virtual "${code}")
    set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS
                 "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${virtual},code=${code}>")
  endforeach()
  set(cuda_sources ${cuda_sources} ${sources} PARENT_SCOPE)
endfunction()

# The generator writes a flash_compile_for() for each unit of attention kernels.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m build_tools.cuda_units "${generated}" "${FLASH_CUDA_ARCHS}"
          "${FLASH_SM80_ARCHS}" "${FLASH_KERNELS}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMAND_ERROR_IS_FATAL ANY)
include("${generated}/units.cmake")

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS "${csrc}/cuda/*.cu")
flash_compile_for("${FLASH_CUDA_ARCHS}" "${portable_sources}")
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS "${csrc}/cuda/*.cpp")

# No fast math, and no relocatable device code, under which ptxas ignores setmaxnreg.
add_library(flash_cuda STATIC ${cuda_sources} ${host_sources})
target_compile_options(flash_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>
                                          $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>)
target_include_directories(flash_cuda PUBLIC "${csrc}" "${generated}")
target_include_directories(flash_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
foreach(aid FLASH_TRAP_ON_DEADLOCK FLASH_FOR_RACECHECK)
  if(${aid})
    target_compile_definitions(flash_cuda PRIVATE ${aid})
  endif()
endforeach()

# What build_tools/audit.py reads.
set_property(
  TARGET flash_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  "${Python_EXECUTABLE}" -I "${CMAKE_CURRENT_LIST_DIR}/keep_log.py" ${CMAKE_CUDA_COMPILER_LAUNCHER})
file(GENERATE OUTPUT cuda_objects.txt CONTENT "$<TARGET_OBJECTS:flash_cuda>")
