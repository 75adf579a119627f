# Defines tensorwire::tensorwire (shared) and tensorwire::static.
if(TARGET tensorwire::tensorwire)
  return()
endif()

get_filename_component(_tensorwire_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(tensorwire::tensorwire SHARED IMPORTED)
set_target_properties(tensorwire::tensorwire PROPERTIES
  IMPORTED_LOCATION "${_tensorwire_prefix}/lib/libtensorwire.so.1"
  IMPORTED_SONAME "libtensorwire.so.1"
  INTERFACE_INCLUDE_DIRECTORIES "${_tensorwire_prefix}/include")

add_library(tensorwire::static STATIC IMPORTED)
set_target_properties(tensorwire::static PROPERTIES
  IMPORTED_LOCATION "${_tensorwire_prefix}/lib/libtensorwire.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_tensorwire_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")

unset(_tensorwire_prefix)
