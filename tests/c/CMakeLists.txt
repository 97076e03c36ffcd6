# A user's project, which finds an installed gyre and links the manual's example to each library.
cmake_minimum_required(VERSION 3.21)
project(gyre_caller C)

find_package(gyre 99 QUIET)
if(gyre_FOUND)
    message(FATAL_ERROR "gyre ${gyre_VERSION} passed for version 99")
endif()
find_package(gyre ${WANTED_VERSION} REQUIRED)

foreach(library gyre static)
    add_executable(with_${library} ../../docs/reference/example.c)
    target_link_libraries(with_${library} PRIVATE gyre::${library} m)
endforeach()
