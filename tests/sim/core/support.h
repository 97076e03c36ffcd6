// The simulator's settings, its log, and the frame around every call into a stand-in library.
#pragma once

#include <functional>
#include <string>

namespace sim {

// The folder that this copy of the libraries was loaded from.
const std::string& folder();

// A line of the folder's `settings` file, which tests/src/sim.rs writes.
const std::string& setting(const std::string& key);
size_t number(const std::string& key);

// How many of `bytes` undefined bytes are filled with garbage.
size_t poisoned(size_t bytes);

// Appends a line to the folder's `log` file.
void record(const char* kind, const std::string& text);

// Records something that a real library or card would not have survived. It fails the test.
void report_fault(const std::string& text);

// Ends a call with `status`, for a reason that a correct caller can meet, such as a full memory.
[[noreturn]] void refuse(int status);

// Ends a call with `status` and reports a fault, unless `holds`.
void require(bool holds, int status, const std::string& rule);

// Logs the call and runs `body` under the simulator's one lock. Returns 0, or the status that ended it.
int call(const char* name, const std::function<void()>& body);

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& contents);

// Runs a shell command, and adds what it prints to `output`.
bool shell(const std::string& command, std::string& output);
std::string quoted(const std::string& word);

}  // namespace sim

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))
