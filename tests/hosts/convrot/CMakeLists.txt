# A stand-in for the ggml of older stable-diffusion.cpp, which no package ships: the ggml at HOST_SOURCE, taught
# to build the two ConvRot nodes, and with that project's longer tensor names. It cannot compute them itself.
cmake_minimum_required(VERSION 3.21)
project(gyre_convrot_host C CXX)

include(../host_options.cmake)
copy_for_patching(${HOST_SOURCE})

patch(include/ggml.h "GGML_OP_GLU," "GGML_OP_GLU, GGML_OP_QUANTIZE_I8_CONVROT,")
patch(include/ggml.h "#ifndef GGML_MAX_NAME" "#define GGML_MAX_NAME 160\n#ifndef GGML_MAX_NAME")
file(APPEND ${patched}/include/ggml.h "#include \"convrot_ops.h\"\n")
file(COPY convrot_ops.h DESTINATION ${patched}/include)

patch(src/ggml.c "\"GLU\"," "\"GLU\", \"QUANTIZE_I8_CONVROT\",")
patch(src/ggml.c "\"glu(x)\"," "\"glu(x)\", \"convrot(x)\",")
patch(src/ggml.c "static_assert(GGML_OP_COUNT == " "static_assert(GGML_OP_COUNT == 1 + ")

add_subdirectory(${patched} host)
target_sources(ggml-base PRIVATE convrot_ops.c)
# The scheduler's work is part of what the benchmark of a step measures.
target_compile_options(ggml-base PRIVATE -O2)
file(COPY ${patched}/include DESTINATION ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
