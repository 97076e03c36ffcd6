//! Holds the plugin's declarations against one host's headers.
//!
//! `tests/hosts/headers.rs` compiles and runs this, with `BINDINGS` naming bindgen's reading of those headers.
//! It prints the layout that matches, and the constants that this host does not have.
#![allow(dead_code, non_camel_case_types, non_upper_case_globals)]

use std::mem::offset_of;

#[path = "../../ffi/src/ggml/abi/layout.rs"]
mod layout;
#[path = "../../ffi/src/ggml/abi/types.rs"]
mod ours;
#[path = "../../ffi/src/ggml/abi/signatures.rs"]
mod signatures;

mod host {
    include!(env!("BINDINGS"));
}

/// Stands where `signatures` looks for our types, so that it is compiled with the host's.
mod types {
    pub use crate::host::{
        ggml_backend as Backend, ggml_backend_buffer as Buffer, ggml_backend_buffer_type as BufferType,
        ggml_backend_dev_props as DeviceProps, ggml_backend_device as Device, ggml_backend_event as Event,
        ggml_backend_reg as Registry, ggml_cgraph as Cgraph, ggml_tensor as Tensor,
    };
}

const BINDINGS: &str = include_str!(env!("BINDINGS"));
const OURS: &str = include_str!("../../ffi/src/ggml/abi/types.rs");

/// Compiles only if every function has the host's signature. A struct literal must name every field, so
/// none can be left out here.
fn signatures_match() {
    macro_rules! table {
        ($ours:ident, $theirs:ident: $($slot:ident)*) => {
            let _ = |table: host::$theirs| signatures::$ours { $($slot: table.$slot.unwrap()),* };
        };
    }
    table!(RegistryCallbacks, ggml_backend_reg_i: get_name get_device_count get_device get_proc_address);
    table!(DeviceCallbacks, ggml_backend_device_i: get_name get_description get_memory get_type get_props
        init_backend get_buffer_type get_host_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op
        event_new event_free event_synchronize);
    table!(BackendCallbacks, ggml_backend_i: get_name free graph_compute);
    table!(AsyncCallbacks, ggml_backend_i: set_tensor_async get_tensor_async cpy_tensor_async synchronize
        event_record event_wait);
    table!(BufferTypeCallbacks, ggml_backend_buffer_type_i: get_name alloc_buffer get_alignment is_host);
    table!(BufferCallbacks, ggml_backend_buffer_i: free_buffer get_base memset_tensor set_tensor get_tensor clear);
    let _ = |set: host::ggml_backend_set_n_threads_t| -> Option<signatures::SetThreads> { set };
    let _ = |set: host::ggml_backend_set_abort_callback_t| -> Option<signatures::SetAbortCallback> { set };

    macro_rules! functions {
        ($($name:ident)*) => { let _ = signatures::HostFunctions { $($name: host::$name),* }; };
    }
    functions!(ggml_op_name ggml_op_desc ggml_type_name ggml_nbytes ggml_graph_n_nodes ggml_graph_nodes
        ggml_log_internal ggml_backend_cpu_buffer_type ggml_backend_cpu_buffer_from_ptr ggml_backend_buft_is_host
        ggml_backend_buffer_get_type ggml_backend_buffer_free ggml_backend_dev_by_type ggml_backend_dev_backend_reg
        ggml_backend_dev_init ggml_backend_free ggml_tensor_overhead ggml_backend_buft_alloc_buffer
        ggml_backend_dev_supports_op ggml_backend_graph_compute ggml_backend_tensor_get ggml_backend_tensor_set);
}

fn structs_match() {
    fn size<S, F>(_: fn(&S) -> &F) -> usize {
        size_of::<F>()
    }
    macro_rules! fields {
        ($ours:ident, $theirs:ident: $($field:ident)*) => {$(
            assert_eq!(
                (offset_of!(ours::$ours, $field), size(|s: &ours::$ours| &s.$field)),
                (offset_of!(host::$theirs, $field), size(|s: &host::$theirs| &s.$field)),
                stringify!($ours.$field),
            );
        )*};
    }
    fields!(Tensor, ggml_tensor: type_ buffer ne nb op op_params flags src view_src view_offs data);
    assert_eq!(offset_of!(ours::Tensor, name), offset_of!(host::ggml_tensor, name));
    fields!(DeviceProps, ggml_backend_dev_props: name description memory_free memory_total type_ device_id);
    assert_eq!(offset_of!(ours::DeviceProps, caps), offset_of!(host::ggml_backend_dev_props, caps));
    assert_eq!(size_of::<ours::DeviceProps>(), size_of::<host::ggml_backend_dev_props>());
    fields!(Cgraph, ggml_cgraph: n_nodes nodes use_counts visited_hash_set);
    fields!(HashSet, ggml_hash_set: size used keys);
    fields!(Event, ggml_backend_event: device context);
    fields!(DeviceCaps, ggml_backend_dev_caps: async_ host_buffer buffer_from_host_ptr events);
    if let Some(place) = fields_of("ggml_backend_dev_caps").iter().position(|&name| name == "mmap_support") {
        assert_eq!(place, offset_of!(ours::DeviceCaps, mmap_support));
    }

    if host::GGML_BACKEND_API_VERSION >= 3 {
        assert_eq!(fields_of("ggml_cgraph").last(), Some(&"uid"));
        assert_eq!(ours::GRAPH_UID_OFFSET + size_of::<u64>(), size_of::<host::ggml_cgraph>());
    }

    assert_eq!(fields_of("ggml_backend_reg"), ["api_version", "iface", "context"]);
    assert_eq!(fields_of("ggml_backend_device"), ["iface", "reg", "context"]);
    assert_eq!(fields_of("ggml_backend"), ["guid", "iface", "device", "context"]);
    assert_eq!(fields_of("ggml_backend_buffer_type"), ["iface", "device", "context"]);
    assert_eq!(fields_of("ggml_backend_buffer")[..3], ["iface", "buft", "context"]);
}

/// A struct's fields in order, from the assertions that bindgen writes for it.
fn fields_of(name: &str) -> Vec<&'static str> {
    let marker = format!("\"Offset of field: {name}::");
    BINDINGS.split(marker.as_str()).skip(1).filter_map(|rest| rest.split('"').next()).collect()
}

fn constants(source: &str) -> impl Iterator<Item = (&str, &str)> {
    source.split("pub const ").skip(1).filter_map(|rest| {
        let (name, rest) = rest.split_once(':')?;
        Some((name.trim(), rest.split_once('=')?.1.split_once(';')?.0.trim()))
    })
}

fn main() {
    structs_match();

    let is = |slots: layout::Slots, table: &str| slots.names().eq(fields_of(table));
    assert!(is(layout::REGISTRY, "ggml_backend_reg_i") && is(layout::DEVICE, "ggml_backend_device_i"));
    for layout in layout::LAYOUTS {
        if layout.api_version == host::GGML_BACKEND_API_VERSION as i32
            && is(layout.buffer_type, "ggml_backend_buffer_type_i")
            && is(layout.buffer, "ggml_backend_buffer_i")
            && is(layout.backend, "ggml_backend_i")
        {
            println!("layout {}", layout.releases);
        }
    }

    for (name, value) in constants(OURS) {
        match constants(BINDINGS).find(|&(theirs, _)| theirs == name) {
            Some((_, theirs)) => assert_eq!(value, theirs.replace(' ', ""), "{name}"),
            None => println!("no {name}"),
        }
    }
}
