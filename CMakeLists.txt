cmake_minimum_required(VERSION 3.26)
project(kvcached LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native STABLE_ABI
  csrc/cuda_backend.cpp
  csrc/host_backend.cpp
  csrc/mapper.cpp
  csrc/module.cpp
  csrc/reservation.cpp
)
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION kvcached/memory)
