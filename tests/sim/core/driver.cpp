#include "driver.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <ctime>
#include <list>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace sim {

struct Graph {
    int card;
    bool is_executable;
    std::vector<std::function<void()>> work;
};

struct Stream {
    int card;
    bool non_blocking;
    std::list<std::function<void()>> queued;
    // How many pieces of work have left the queue.
    size_t started = 0;

    size_t end() const { return started + queued.size(); }
};

struct Event {
    int card;
    bool timed;
    // Negative until the stream reaches the event.
    double milliseconds = -1;
    // Where it was last recorded.
    Stream* stream = nullptr;
    size_t position = 0;
};

struct Module {
    int card;
    Kernel kernel;
    size_t dynamic_shared_limit;
};

namespace {

struct Card {
    Stream default_stream;
    // As on hardware, a kernel's fault fails every later call on its card.
    bool failed;
};

// Handles are never deleted, so that a stale one cannot pass for a new one.
template <class Handle>
std::set<Handle*>& live() {
    static auto& handles = *new std::set<Handle*>;
    return handles;
}

Card& card_state(int card) {
    static auto& cards = *new std::map<int, Card>;
    return cards.try_emplace(card, Card{{card, false, {}}, false}).first->second;
}

int current_card() {
    require(thread_card() >= 0, invalid_context, "no context is current on this thread");
    if (card_state(thread_card()).failed) refuse(launch_failed);
    return thread_card();
}

template <class Handle>
Handle* created(Handle handle) {
    // Off the heap, where a test would take it for gyre's leak.
    constexpr size_t most = 1 << 22;
    static auto* const all = static_cast<Handle*>(mmap(nullptr, most * sizeof(Handle), PROT_READ | PROT_WRITE,
                                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    static size_t used = 0;
    require(used < most, out_of_memory, "the simulator has run out of handles");
    return *live<Handle>().insert(new (all + used++) Handle(std::move(handle))).first;
}

template <class Handle>
Handle& checked(Handle* handle) {
    require(live<Handle>().count(handle), invalid_handle, "the handle was destroyed or never created");
    return *handle;
}

template <class Handle>
Handle& on_current_card(Handle* handle) {
    require(checked(handle).card == current_card(), invalid_handle, "the handle belongs to another card");
    return *handle;
}

Stream& resolve(Stream* stream) {
    return stream ? on_current_card(stream) : card_state(current_card()).default_stream;
}

// Device memory must be mapped. A wait for an event comes back here for the event's stream.
void run_until(Stream& stream, size_t position) {
    while (stream.started < position) {
        const auto work = std::move(stream.queued.front());
        stream.queued.pop_front();
        ++stream.started;
        if (!card_state(stream.card).failed) work();
    }
}

void drain(Stream& stream) {
    if (stream.queued.empty()) return;
    const MappedMemory mapped;
    run_until(stream, stream.end());
}

// The size of each pinned allocation, by its start.
std::map<const char*, size_t>& pinned() {
    static auto& sizes = *new std::map<const char*, size_t>;
    return sizes;
}

bool is_pinned(const char* address) {
    auto after = pinned().upper_bound(address);
    return after != pinned().begin() && (--after, address < after->first + after->second);
}

void drain_card(int card) {
    drain(card_state(card).default_stream);
    for (Stream* stream : live<Stream>()) {
        if (stream->card == card) drain(*stream);
    }
}

// The default stream and the streams that are not non-blocking wait for each other.
Stream& ordered(Stream* handle) {
    Stream& stream = resolve(handle);
    if (handle) {
        if (!stream.non_blocking) drain(card_state(stream.card).default_stream);
        return stream;
    }
    for (Stream* other : live<Stream>()) {
        if (other->card == stream.card && !other->non_blocking) drain(*other);
    }
    return stream;
}

constexpr int relaxed_capture = 2;
thread_local int capture_mode = 0;

// For allocations, frees and waits, which a capture in the default mode forbids to every thread that is not relaxed.
void require_capture_allows() {
    require(!number("foreign_capture") || capture_mode == relaxed_capture, capture_unsupported, "the call spoils another library's capture");
}

void* device_bytes(uintptr_t address, size_t bytes) {
    require(bytes == 0 || on_card(current_card(), address, bytes), invalid_value,
            format("%zu bytes at %#zx are not within an allocation of this card", bytes, address));
    return reinterpret_cast<void*>(address);
}

}  // namespace

const char* status_text(int status) {
    switch (status) {
        case 0: return "no error";
        case invalid_value: return "invalid argument";
        case out_of_memory: return "out of memory";
        case not_initialized: return "initialization error";
        case no_device: return "no device is detected";
        case invalid_device: return "invalid device ordinal";
        case invalid_image: return "device kernel image is invalid";
        case invalid_context: return "invalid device context";
        case no_binary_for_gpu: return "no kernel image is available for execution on the device";
        case invalid_handle: return "invalid resource handle";
        case not_found: return "named symbol not found";
        case not_ready: return "device not ready";
        case launch_failed: return "unspecified launch failure";
        case capture_unsupported: return "operation not permitted when stream is capturing";
        default: return "unknown error";
    }
}

int& thread_card() {
    // HIP starts each thread on the first card; CUDA starts it with no context.
    thread_local int card = setting("vendor") == "Amd" ? 0 : -1;
    return card;
}

void require_card(int card) { require(size_t(card) < number("cards"), invalid_device, "no such card"); }

void card_name(char* name, int bytes, int card) {
    require_card(card);
    snprintf(name, bytes, "%s", setting("name").c_str());
}

bool is_integrated(int card) { return card == 0 && !setting("integrated").empty(); }

void pci_address(char* address, int bytes, int card) {
    require_card(card);
    require(bytes >= 13, invalid_value, "a PCI address takes 13 bytes");
    snprintf(address, bytes, setting("vendor") == "Amd" ? "0000:%02x:00.0" : "0000:%02X:00.0", 0x1a + card);
}

void memory_info(size_t* free, size_t* total) {
    *free = free_bytes(current_card());
    *total = number("memory");
}

uintptr_t device_allocate(size_t bytes) {
    require_capture_allows();
    const uintptr_t address = allocate(current_card(), bytes);
    if (!address) refuse(out_of_memory);
    return address;
}

void device_free(uintptr_t address) {
    require_capture_allows();
    const Allocation* allocation = allocation_before(address);
    require(allocation && allocation->start == address, invalid_value, "the address starts no allocation");
    drain_card(current_card());
    release(address);
}

void* pinned_allocate(size_t bytes, unsigned flags) {
    require_capture_allows();
    constexpr size_t page = 4096;
    current_card();
    require(bytes > 0 && flags <= 1, invalid_value, "the size is zero, or the flags are not simulated");
    // Pinning more than the card holds fails here, so that tests can see it fail.
    if (bytes > number("memory")) refuse(out_of_memory);
    char* start = static_cast<char*>(aligned_alloc(page, (bytes + page - 1) / page * page));
    memset(start, poison, bytes);
    pinned()[start] = bytes;
    record("pinned", std::to_string(bytes));
    return start;
}

void pinned_free(void* start) {
    require_capture_allows();
    drain_card(current_card());
    require(pinned().erase(static_cast<char*>(start)), invalid_value, "the address starts no pinned allocation");
    free(start);
}

void copy_on_device(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream) {
    enqueue(stream, [=, to = device_bytes(to, bytes), from = device_bytes(from, bytes)] { memcpy(to, from, bytes); });
}

void copy_to_peer(uintptr_t to, int to_card, uintptr_t from, int from_card, size_t bytes, Stream* stream) {
    require(on_card(to_card, to, bytes) && on_card(from_card, from, bytes), invalid_value,
            "a range is not within an allocation of the card that is named for it");
    enqueue(stream, [=] { memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes); });
}

void map_peer(int card, unsigned flags) {
    require_card(card);
    require(card != current_card() && flags == 0, invalid_value, "a card is not its own peer, and there are no flags");
}

void copy_to_device(uintptr_t to, const void* from, size_t bytes, Stream* stream) {
    if (is_pinned(static_cast<const char*>(from))) {
        return enqueue(stream, [=, to = device_bytes(to, bytes)] { memcpy(to, from, bytes); });
    }
    // Pageable memory is staged before the call returns, but reaches the card only in the stream's own time.
    enqueue(stream,
            [to = device_bytes(to, bytes), staged = std::string(static_cast<const char*>(from), bytes)] {
                staged.copy(static_cast<char*>(to), staged.size());
            });
}

void copy_to_host(void* to, uintptr_t from, size_t bytes, Stream* stream) {
    require(!allocation_before(uintptr_t(to)), invalid_value, "the destination is device memory");
    enqueue(stream, [=, from = device_bytes(from, bytes)] { memcpy(to, from, bytes); });
}

void fill(uintptr_t to, unsigned char value, size_t bytes, Stream* stream) {
    enqueue(stream, [=, to = device_bytes(to, bytes)] { memset(to, value, bytes); });
}

Stream* create_stream(unsigned flags) {
    require(flags <= 1, invalid_value, "unknown flags");
    return created(Stream{current_card(), flags == 1, {}});
}

void destroy_stream(Stream* stream) {
    drain(checked(stream));
    live<Stream>().erase(stream);
}

void enqueue(Stream* stream, std::function<void()> work) { ordered(stream).queued.push_back(std::move(work)); }

void swap_capture_mode(int* mode) {
    require(*mode >= 0 && *mode <= relaxed_capture, invalid_value, "the mode is unknown");
    std::swap(*mode, capture_mode);
}

Graph* create_graph() {
    if (number("graphs_fail")) refuse(out_of_memory);
    return created(Graph{current_card(), false, {}});
}

Graph* instantiate(Graph* graph) {
    require(!on_current_card(graph).is_executable, invalid_handle, "the handle is no graph");
    return created(Graph{graph->card, true, graph->work});
}

void launch_graph(Graph* executable, Stream* stream) {
    require(on_current_card(executable).is_executable, invalid_handle, "the handle is no executable");
    // HIP does not promise to keep an executable until its launches have run.
    enqueue(stream, [executable] {
        if (!live<Graph>().count(executable)) report_fault("an executable was destroyed before it ran");
    });
    for (const auto& work : executable->work) enqueue(stream, work);
}

void destroy_graph(Graph* graph, bool is_executable) {
    require(checked(graph).is_executable == is_executable, invalid_handle, "the handle is of the other kind");
    decltype(graph->work)().swap(graph->work);
    live<Graph>().erase(graph);
}

void synchronize(Stream* stream) {
    require_capture_allows();
    drain(ordered(stream));
    current_card();
}

void synchronize_card() {
    require(!number("foreign_capture"), capture_unsupported, "a wait for the whole card spoils another library's capture");
    drain_card(current_card());
    current_card();
}

Event* create_event(unsigned flags) {
    constexpr unsigned blocking_sync = 1, disable_timing = 2;
    require(flags <= (blocking_sync | disable_timing), invalid_value, "unknown flags");
    return created(Event{current_card(), !(flags & disable_timing)});
}

void destroy_event(Event* event) { live<Event>().erase(&checked(event)); }

void record_event(Event* event, Stream* stream) {
    on_current_card(event).milliseconds = -1;
    enqueue(stream, [event] {
        timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    });
    event->stream = &resolve(stream);
    event->position = event->stream->end();
}

void wait_for_event(Stream* stream, Event* event) {
    if (!checked(event).stream) return;
    enqueue(stream, [recorded = *event] { run_until(*recorded.stream, recorded.position); });
}

// Each query lets the event's stream do one piece of work, so that polling ends.
void query_event(Event* event) {
    require_capture_allows();
    Stream* stream = on_current_card(event).stream;
    if (!stream || stream->started >= event->position) return;
    const MappedMemory mapped;
    run_until(*stream, stream->started + 1);
    refuse(not_ready);
}

void synchronize_event(Event* event) {
    require_capture_allows();
    if (on_current_card(event).stream) {
        const MappedMemory mapped;
        run_until(*event->stream, event->position);
    }
    current_card();
}

float elapsed_milliseconds(Event* start, Event* end) {
    for (Event* event : {start, end}) {
        require(checked(event).timed, invalid_handle, "the event has timing disabled");
        require(event->milliseconds >= 0, invalid_handle, "the event has not completed");
    }
    return end->milliseconds - start->milliseconds;
}

Module* load_module(const void* image) {
    const int card = current_card();
    const Kernel kernel = load_image(image);
    if (!kernel.entry) refuse(invalid_image);
    int ptx_level, card_level;
    const bool is_earlier_ptx = sscanf(kernel.entry->target, "compute_%d", &ptx_level) == 1 &&
                                sscanf(setting("processor").c_str(), "sm_%d", &card_level) == 1 &&
                                ptx_level <= card_level;
    if (kernel.entry->target != setting("processor") && !is_earlier_ptx) refuse(no_binary_for_gpu);
    return created(Module{card, kernel, number("shared_per_block") - kernel.variables.shared_bytes});
}

void unload_module(Module* module) {
    drain_card(checked(module).card);
    live<Module>().erase(module);
}

Module* module_function(Module* module, const char* name) {
    if (strcmp(checked(module).kernel.entry->name, name) != 0) refuse(not_found);
    return module;
}

size_t parameter_bytes(Module* function) { return checked(function).kernel.entry->parameter_bytes; }

void allow_dynamic_shared(Module* function, int bytes) {
    const size_t total = checked(function).kernel.variables.shared_bytes + bytes;
    require(bytes >= 0 && total <= number("shared_opt_in"), invalid_value,
            format("%zu bytes of shared memory exceed the card's limit", total));
    function->dynamic_shared_limit = bytes;
}

// Checks the limits that both vendors have, and returns the kernel's work.
static std::function<void()> work_of(const char* event, Module* function, uint3 grid, uint3 block,
                                     unsigned dynamic_shared_bytes, void** parameters, void** extra) {
    const Module& module = on_current_card(function);
    const SimEntry& entry = *module.kernel.entry;
    const std::string shape = format("%s grid (%u, %u, %u) block (%u, %u, %u) shared %u", entry.name, grid.x,
                                     grid.y, grid.z, block.x, block.y, block.z, dynamic_shared_bytes);
    const auto limit = [&](bool holds, const char* rule) {
        require(holds, invalid_value, shape + ": " + rule);
    };
    limit(grid.x && grid.y && grid.z && block.x, "a size is zero");
    limit(grid.x < 1u << 31 && grid.y <= 65535 && grid.z <= 65535, "the grid is too large");
    limit(block.y == 1 && block.z == 1, "only one-dimensional blocks are simulated");
    limit(block.x <= 1024 && block.x <= entry.max_threads, "the block is too large");
    limit(dynamic_shared_bytes <= module.dynamic_shared_limit, "too much dynamic shared memory");
    limit(parameters && !extra, "only `kernelParams` is simulated");

    record(event, shape);
    const std::string parameter(static_cast<const char*>(parameters[0]), entry.parameter_bytes);
    return [function, launch = Launch{&module.kernel, module.card, grid, block.x, dynamic_shared_bytes, parameter}] {
        if (!live<Module>().count(function)) report_fault("a kernel runs after its module was unloaded");
        const std::string failure = run_grid(launch);
        if (failure.empty()) return;
        report_fault(failure);
        card_state(launch.card).failed = true;
    };
}

void launch(Module* function, uint3 grid, uint3 block, unsigned dynamic_shared_bytes, Stream* stream,
            void** parameters, void** extra) {
    enqueue(stream, work_of("launch", function, grid, block, dynamic_shared_bytes, parameters, extra));
}

uintptr_t add_kernel_node(Graph* graph, const uintptr_t* awaited, size_t count, Module* function, uint3 grid,
                          uint3 block, unsigned dynamic_shared_bytes, void** parameters, void** extra) {
    auto& work = on_current_card(graph).work;
    require(!graph->is_executable, invalid_handle, "the handle is no graph");
    require(work.empty() ? count == 0 && !awaited : count == 1 && *awaited == work.size(), invalid_value,
            "a node does not follow the one before it");
    work.push_back(work_of("node", function, grid, block, dynamic_shared_bytes, parameters, extra));
    return work.size();
}

}  // namespace sim
