#include "compiler.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "image.h"
#include "support.h"

namespace sim {
namespace {

std::set<Program*>& programs = *new std::set<Program*>;

// Floating point is evaluated as written, signed integers wrap and any type may alias another, as on a GPU.
// Most kernels take longer to compile than to run, so they are optimized little.
// The sanitizers only plant the hooks of access.cpp; turning loops into calls of memcpy would go around them.
const char* const compile_options =
    "-std=c++17 -O1 -gdwarf-4 -g1 -fPIC -fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-rtti "
    "-fno-plt -nostdinc "
    "-ffp-contract=off -fno-math-errno -fwrapv -fno-strict-aliasing -fno-tree-loop-distribute-patterns "
    "-fno-stack-protector -Werror=stack-usage=32768 -Werror=return-type -Wno-psabi -Wno-attributes "
    "-fsanitize=thread,alignment -fno-sanitize-recover=alignment --param=tsan-instrument-func-entry-exit=0";

// 128-bit FNV-1a.
std::string digest(const std::string& text) {
    using Wide = unsigned __int128;
    Wide hash = Wide(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
    for (unsigned char byte : text) hash = (hash ^ byte) * (Wide(1) << 88 | 0x13b);
    return format("%016lx%016lx", uint64_t(hash >> 64), uint64_t(hash));
}

// The lines that export the kernel. That of NAME.cu is called gyre_NAME.
std::string entry_definition(const Program& program, const Target& target) {
    const std::string name = "gyre_" + program.name.substr(0, program.name.rfind('.'));
    return format("\nSIM_ENTRY(%s, \"%s\")\n", name.c_str(), target.name.c_str());
}

// Runs `command` among `files` and returns the `image` that it makes. Results are kept by content, and a lock
// makes a second process wait for the first one's.
std::string build_once(const std::map<std::string, std::string>& files, const std::string& command,
                       std::string& log) {
    std::string inputs = command;
    for (const auto& [name, text] : files) inputs += '\0' + name + '\0' + text;
    const std::string result = setting("cache") + "/" + digest(inputs);
    const int lock = open((result + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);
    flock(lock, LOCK_EX);
    if (access(result.c_str(), F_OK) != 0) {
        const std::string work = result + ".work";
        for (const auto& [name, text] : files) write_file(work + "/" + name, text);
        // Any simulator's core will do, since an image records only its soname. A killed one may have left a link.
        unlink((work + "/core.so").c_str());
        symlink((folder() + "/core.so").c_str(), (work + "/core.so").c_str());
        shell("cd " + quoted(work) + " && " + command + " && mv image " + quoted(result), log);
        shell("rm -r " + quoted(work), log);
    }
    flock(lock, LOCK_UN);
    close(lock);
    return read_file(result);
}

}  // namespace

Program* create_program(const char* source, const char* name, int header_count, const char* const* headers,
                        const char* const* header_names) {
    require(source && header_count >= 0, invalid_input, "a program needs a source");
    require(header_count == 0 || (headers && header_names), invalid_input, "headers need texts and names");
    auto* program = new Program{name ? name : "default_program", source, {}, "", ""};
    for (int i = 0; i < header_count; ++i) program->headers[header_names[i]] = headers[i];
    programs.insert(program);
    return program;
}

Program& live_program(Program* program) {
    require(programs.count(program), invalid_program, "no such program");
    return *program;
}

void destroy_program(Program** program) {
    delete &live_program(*program);
    programs.erase(*program);
    *program = nullptr;
}

int compile(Program& program, const Target& target) {
    auto files = program.headers;
    const std::string models = setting("sources") + "/kernel/";
    for (const std::string name : {"abi.h", "prelude.h", "matrix_cores.h"}) files[name] = read_file(models + name);
    for (const std::string name : {"ptx.cuh", "amdgcn.cuh"}) files["arch/" + name] = read_file(models + name);
    files["program.cpp"] = setting("planted") + "\n#line 1 \"" + program.name + "\"\n" + program.source +
                           entry_definition(program, target);

    std::string macros = format(" -DSIM_WAVE=%u", target.wave);
    for (const std::string& macro : target.macros) macros += " " + quoted(macro);
    const std::string command =
        setting("compiler") + " " + compile_options + macros + " -I. -include prelude.h -c program.cpp && " +
        setting("compiler") +
        " -shared -nostartfiles -Wl,-z,defs,-z,noseparate-code program.o -o image core.so";
    const std::string image = build_once(files, command, program.log);
    if (image.empty()) return compilation_failed;

    const size_t shared = variables_of(image).shared_bytes;
    if (shared > target.static_shared_limit) {
        program.log = format("%zu bytes of static shared memory exceed the limit of %zu", shared,
                             target.static_shared_limit);
        return compilation_failed;
    }
    program.image = image;
    program.is_ptx = after_prefix(target.name.c_str(), {"compute_"});
    return 0;
}

const char* after_prefix(const char* option, std::initializer_list<const char*> prefixes) {
    for (const char* prefix : prefixes) {
        if (strncmp(option, prefix, strlen(prefix)) == 0) return option + strlen(prefix);
    }
    return nullptr;
}

}  // namespace sim
