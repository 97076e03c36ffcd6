#include "support.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <mutex>

namespace sim {
namespace {

struct Ended {
    int status;
    std::string broken_rule;
};

[[noreturn]] void give_up(const std::string& why) {
    fprintf(stderr, "GPU simulator: %s\n", why.c_str());
    abort();
}

std::string read_stream(FILE* stream) {
    std::string contents;
    char chunk[4096];
    while (size_t bytes = fread(chunk, 1, sizeof chunk, stream)) contents.append(chunk, bytes);
    return contents;
}

void write_whole(const std::string& path, const std::string& contents, int flags) {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0755);
    if (write(file, contents.data(), contents.size()) != ssize_t(contents.size()))
        give_up("cannot write " + path);
    close(file);
}

std::mutex one_call;
// How many calls that can fail succeed before one does. Negative if none is to fail.
long calls_until_failure = -1;
long live_objects = 0;

bool mentions(const char* name, std::initializer_list<const char*> words) {
    for (const char* word : words) {
        if (strcasestr(name, word)) return true;
    }
    return false;
}

bool makes_object(const char* name) {
    return mentions(name, {"Create", "Alloc", "ModuleLoad", "Instantiate", "Retain"});
}

bool ends_object(const char* name) { return mentions(name, {"Destroy", "Free", "Unload", "Release"}); }

// Giving something back and choosing a card fail only once the driver is lost.
bool can_fail(const char* name) {
    return !ends_object(name) && !mentions(name, {"Current", "CaptureMode", "GetDevice", "SetDevice"});
}

// A wait that fails leaves no work behind.
void fail_injected(const char* name, const std::function<void()>& body) {
    constexpr int out_of_memory = 2, unknown = 999;
    record("injected", name);
    if (mentions(name, {"Synchronize"})) body();
    refuse(mentions(name, {"Alloc"}) ? out_of_memory : unknown);
}

}  // namespace

// Makes one call fail, after `calls` others that could have, or none if that is negative. Returns whether the
// failure that was asked for before is still to come.
SIM_EXPORT bool sim_fail_call(long calls) {
    const std::lock_guard held(one_call);
    return std::exchange(calls_until_failure, calls) >= 0;
}

// How many allocations, contexts, streams, events, modules, graphs, programs and BLAS objects exist.
SIM_EXPORT long sim_live_objects() {
    const std::lock_guard held(one_call);
    return live_objects;
}

const std::string& folder() {
    // Statics are leaked throughout the simulator, since a host may call in while its process exits.
    static const std::string& path = *[] {
        Dl_info self;
        dladdr(reinterpret_cast<void*>(&give_up), &self);
        const std::string library = self.dli_fname;
        return new std::string(library.substr(0, library.rfind('/')));
    }();
    return path;
}

const std::string& setting(const std::string& key) {
    static const auto& values = *[] {
        auto* values = new std::map<std::string, std::string>;
        const std::string text = read_file(folder() + "/settings");
        for (size_t start = 0, end; (end = text.find('\n', start)) != text.npos; start = end + 1) {
            const size_t equals = text.find('=', start);
            (*values)[text.substr(start, equals - start)] = text.substr(equals + 1, end - equals - 1);
        }
        return values;
    }();
    const auto found = values.find(key);
    if (found == values.end()) give_up("no setting " + key + " in " + folder());
    return found->second;
}

size_t number(const std::string& key) { return std::stoull(setting(key)); }

size_t poisoned(size_t bytes) { return number("lean") ? std::min(bytes, size_t(1) << 20) : bytes; }

void record(const char* kind, const std::string& text) {
    static const bool is_lean = number("lean");
    if (is_lean && mentions(kind, {"call", "launch"})) return;
    write_whole(folder() + "/log", kind + (" " + text) + "\n", O_APPEND);
}

void report_fault(const std::string& text) {
    fprintf(stderr, "GPU simulator: FAULT: %s\n", text.c_str());
    record("fault", text);
}

void refuse(int status) { throw Ended{status, ""}; }

void require(bool holds, int status, const std::string& rule) {
    if (!holds) throw Ended{status, rule};
}

int call(const char* name, const std::function<void()>& body) {
    const std::lock_guard held(one_call);
    record("call", name);
    const bool injected = calls_until_failure >= 0 && can_fail(name) && calls_until_failure-- == 0;
    try {
        injected ? fail_injected(name, body) : body();
        // A name is looked at once, since this is on the path of every launch.
        static auto& changes = *new std::map<const char*, int>;
        if (!changes.count(name)) changes[name] = makes_object(name) - ends_object(name);
        live_objects += changes[name];
        return 0;
    } catch (const Ended& ended) {
        if (!ended.broken_rule.empty()) report_fault(name + (": " + ended.broken_rule));
        return ended.status;
    }
}

std::string format(const char* pattern, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

std::string read_file(const std::string& path) {
    FILE* file = fopen(path.c_str(), "rbe");
    if (!file) return "";
    const std::string contents = read_stream(file);
    fclose(file);
    return contents;
}

void write_file(const std::string& path, const std::string& contents) {
    for (size_t slash = 0; (slash = path.find('/', slash + 1)) != path.npos;) {
        mkdir(path.substr(0, slash).c_str(), 0755);
    }
    write_whole(path, contents, O_TRUNC);
}

bool shell(const std::string& command, std::string& output) {
    FILE* pipe = popen(("(" + command + ") 2>&1").c_str(), "re");
    if (!pipe) give_up("cannot run " + command);
    output += read_stream(pipe);
    return pclose(pipe) == 0;
}

std::string quoted(const std::string& word) {
    std::string result = "'";
    for (char letter : word) result += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    return result + "'";
}

}  // namespace sim
