# Builds the two programs that the tests need from an unmodified llama.cpp at HOST_SOURCE.
# llama.cpp's own targets for them would also build its common library, which triples the time.
cmake_minimum_required(VERSION 3.21)
project(gyre_llama_host C CXX)

include(../host_options.cmake)
add_subdirectory(${HOST_SOURCE} host EXCLUDE_FROM_ALL)

# These do the arithmetic; everything else stays unoptimised, which compiles several times faster.
target_compile_options(ggml-base PRIVATE -O1)
target_compile_options(ggml-cpu PRIVATE -O2)

add_executable(llama-simple ${HOST_SOURCE}/examples/simple/simple.cpp)
target_link_libraries(llama-simple PRIVATE llama)

find_package(Threads REQUIRED)
add_executable(test-backend-ops ${HOST_SOURCE}/tests/test-backend-ops.cpp)
target_link_libraries(test-backend-ops PRIVATE ggml Threads::Threads)
add_dependencies(test-backend-ops ggml-cpu)
