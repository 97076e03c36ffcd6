# What every host built from source shares: backends loaded at run time, and one movable bin folder.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_BUILD_TYPE None)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_BACKEND_DL ON CACHE BOOL "")
set(GGML_NATIVE OFF CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")

# A stand-in edits a copy of its source, which is at ${patched}.
set(patched ${CMAKE_BINARY_DIR}/source)

function(copy_for_patching source)
    file(COPY ${source}/ DESTINATION ${patched})
endfunction()

function(patch file before after)
    file(READ ${patched}/${file} text)
    string(FIND "${text}" "${before}" found)
    if(found EQUAL -1)
        message(FATAL_ERROR "${file} does not hold ${before}")
    endif()
    string(REPLACE "${before}" "${after}" text "${text}")
    file(WRITE ${patched}/${file} "${text}")
endfunction()
