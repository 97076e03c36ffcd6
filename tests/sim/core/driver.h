// What the CUDA driver and the HIP runtime have in common. Every function runs inside `call`.
//
// Queued work runs only when something waits for it, so a missing synchronization gives stale data.
#pragma once

#include <functional>
#include <string>

#include "lanes.h"
#include "support.h"

namespace sim {

// CUDA and HIP number these alike.
enum DriverStatus {
    invalid_value = 1,
    out_of_memory = 2,
    not_initialized = 3,
    no_device = 100,
    invalid_device = 101,
    invalid_image = 200,
    invalid_context = 201,
    no_binary_for_gpu = 209,
    invalid_handle = 400,
    not_found = 500,
    not_ready = 600,
    launch_failed = 719,
    capture_unsupported = 900,
};

const char* status_text(int status);

struct Stream;
struct Event;
struct Module;
struct Graph;

// The card that this thread's calls go to, or -1.
int& thread_card();
void require_card(int card);
void card_name(char* name, int bytes, int card);
bool is_integrated(int card);
void pci_address(char* address, int bytes, int card);

void memory_info(size_t* free, size_t* total);
uintptr_t device_allocate(size_t bytes);
void device_free(uintptr_t address);
void* pinned_allocate(size_t bytes, unsigned flags);
void pinned_free(void* start);

// A null stream is the card's default stream.
void copy_to_device(uintptr_t to, const void* from, size_t bytes, Stream* stream);
void copy_to_host(void* to, uintptr_t from, size_t bytes, Stream* stream);
void copy_on_device(uintptr_t to, uintptr_t from, size_t bytes, Stream* stream);
void copy_to_peer(uintptr_t to, int to_card, uintptr_t from, int from_card, size_t bytes, Stream* stream);
void map_peer(int card, unsigned flags);
void fill(uintptr_t to, unsigned char value, size_t bytes, Stream* stream);

Stream* create_stream(unsigned flags);
void destroy_stream(Stream* stream);
void enqueue(Stream* stream, std::function<void()> work);
void synchronize(Stream* stream);
void synchronize_card();
void swap_capture_mode(int* mode);

// A graph is a chain of kernels, whose nodes count from 1. One type serves for a graph and for its executable.
Graph* create_graph();
uintptr_t add_kernel_node(Graph* graph, const uintptr_t* awaited, size_t count, Module* function, uint3 grid,
                          uint3 block, unsigned dynamic_shared_bytes, void** parameters, void** extra);
Graph* instantiate(Graph* graph);
void launch_graph(Graph* executable, Stream* stream);
void destroy_graph(Graph* graph, bool is_executable);

Event* create_event(unsigned flags);
void destroy_event(Event* event);
void record_event(Event* event, Stream* stream);
void wait_for_event(Stream* stream, Event* event);
void query_event(Event* event);
void synchronize_event(Event* event);
float elapsed_milliseconds(Event* start, Event* end);

// A module has one function, so one handle serves for both.
Module* load_module(const void* image);
void unload_module(Module* module);
Module* module_function(Module* module, const char* name);
size_t parameter_bytes(Module* function);
void allow_dynamic_shared(Module* function, int bytes);

// Checks the limits that both vendors have, and queues the kernel.
void launch(Module* function, uint3 grid, uint3 block, unsigned dynamic_shared_bytes, Stream* stream,
            void** parameters, void** extra);

}  // namespace sim
