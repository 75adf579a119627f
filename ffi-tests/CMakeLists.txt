# Builds a C and a C++ test against an installed tensorwire, once for each kind of library.
cmake_minimum_required(VERSION 3.16)
project(tensorwire_ffi_tests C CXX)

find_package(tensorwire 0.1 CONFIG REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

foreach(source handoff.c raii.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name}-cmake-shared ${source})
  target_link_libraries(${name}-cmake-shared tensorwire::tensorwire)
  add_executable(${name}-cmake-static ${source})
  target_link_libraries(${name}-cmake-static tensorwire::static)
endforeach()
