// What the stand-ins for NVRTC and hiprtc share: a program, compiled for this CPU by g++.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace sim {

// NVRTC and hiprtc number these alike.
enum CompilerStatus { invalid_input = 3, invalid_program = 4, invalid_option = 5, compilation_failed = 6 };

struct Program {
    std::string name;
    std::string source;
    std::map<std::string, std::string> headers;
    std::string log;
    std::string image;
    bool is_ptx = false;
};

struct Target {
    std::string name;
    unsigned wave;
    size_t static_shared_limit;
    // The macros that the vendor's compiler would define, and those that kernel/prelude.h needs, as options.
    std::vector<std::string> macros;
};

Program* create_program(const char* source, const char* name, int header_count, const char* const* headers,
                        const char* const* header_names);
Program& live_program(Program* program);
void destroy_program(Program** program);

// Fills the program's image, or its log, and returns a status. It takes no lock, so compiles run in parallel.
int compile(Program& program, const Target& target);

// The rest of `option` if it starts with one of `prefixes`, else null.
const char* after_prefix(const char* option, std::initializer_list<const char*> prefixes);

}  // namespace sim
