//! The orders in which hosts keep their callback tables.
//!
//! ggml adds slots without changing its API version, and embeds each table in its object, so that a new
//! slot also moves the fields after it. To support another host, add a row to [`LAYOUTS`].

use std::fmt;

/// A table's slots in order, under ggml's names and separated by spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots(&'static str);

impl Slots {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.0.split_ascii_whitespace()
    }

    pub fn count(self) -> usize {
        self.names().count()
    }

    pub fn position(self, slot: &str) -> Option<usize> {
        self.names().position(|name| name == slot)
    }
}

/// One generation of ggml's backend interface.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    /// The ggml releases known to have it.
    pub releases: &'static str,
    pub api_version: i32,
    pub buffer_type: Slots,
    pub buffer: Slots,
    pub backend: Slots,
}

pub const LAYOUTS: &[Layout] = &[
    Layout { releases: "0.9", api_version: 2, buffer_type: TYPE, buffer: BUFFER, backend: BACKEND },
    Layout {
        releases: "0.12 to 0.25",
        api_version: 2,
        buffer_type: TYPE,
        buffer: BUFFER_2D,
        backend: BACKEND_2D,
    },
    Layout {
        releases: "0.26 and 0.27",
        api_version: 3,
        buffer_type: TYPE_N,
        buffer: BUFFER_2D,
        backend: BACKEND_2D,
    },
    Layout { releases: "1.0", api_version: 3, buffer_type: TYPE_N, buffer: BUFFER_N, backend: BACKEND_2D },
];

impl Layout {
    /// Whether every such host marks the nodes to compute. The marks came partway through the oldest layout.
    pub fn marks_nodes(&self) -> bool {
        self.backend != BACKEND
    }
}

/// The same in every layout.
pub const REGISTRY: Slots = Slots("get_name get_device_count get_device get_proc_address");
/// The same in every layout.
pub const DEVICE: Slots = Slots(
    "get_name get_description get_memory get_type get_props init_backend get_buffer_type
     get_host_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op
     event_new event_free event_synchronize",
);

const TYPE: Slots = Slots("get_name alloc_buffer get_alignment get_max_size get_alloc_size is_host");
const TYPE_N: Slots = Slots(
    "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size get_alloc_size get_alloc_size_n is_host",
);

const BUFFER: Slots =
    Slots("free_buffer get_base init_tensor memset_tensor set_tensor get_tensor cpy_tensor clear reset");
const BUFFER_2D: Slots = Slots(
    "free_buffer get_base init_tensor memset_tensor set_tensor get_tensor set_tensor_2d get_tensor_2d
     cpy_tensor clear reset",
);
const BUFFER_N: Slots = Slots(
    "free_buffer get_base init_tensor memset_tensor set_tensor get_tensor set_tensor_2d get_tensor_2d
     cpy_tensor clear reset set_tensor_n get_tensor_n cpy_tensor_n",
);

const BACKEND: Slots = Slots(
    "get_name free set_tensor_async get_tensor_async cpy_tensor_async synchronize
     graph_plan_create graph_plan_free graph_plan_update graph_plan_compute graph_compute
     event_record event_wait graph_optimize",
);
const BACKEND_2D: Slots = Slots(
    "get_name free set_tensor_async get_tensor_async set_tensor_2d_async get_tensor_2d_async
     cpy_tensor_async synchronize
     graph_plan_create graph_plan_free graph_plan_update graph_plan_compute graph_compute
     event_record event_wait graph_optimize",
);

/// What the host's own CPU objects show of its layout.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub buffer_type_slots: usize,
    pub buffer_slots: usize,
    /// Absent in a host that loads plugins before its CPU backend.
    pub backend: Option<BackendMeasurement>,
}

/// What only a registered CPU device shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendMeasurement {
    pub api_version: i32,
    pub device_slots: usize,
    pub slots: usize,
    pub graph_compute_slot: Option<usize>,
}

impl Measurement {
    /// The only layout that agrees with everything measured.
    pub fn layout(&self) -> Option<&'static Layout> {
        let mut matches = LAYOUTS.iter().filter(|layout| {
            let expected = BackendMeasurement {
                api_version: layout.api_version,
                device_slots: DEVICE.count(),
                slots: layout.backend.count(),
                graph_compute_slot: layout.backend.position("graph_compute"),
            };
            layout.buffer_type.count() == self.buffer_type_slots
                && layout.buffer.count() == self.buffer_slots
                && self.backend.is_none_or(|backend| backend == expected)
        });
        matches.next().filter(|_| matches.next().is_none())
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} buffer type slots, {} buffer slots", self.buffer_type_slots, self.buffer_slots)?;
        self.backend.map_or(Ok(()), |BackendMeasurement { api_version, device_slots, slots, .. }| {
            write!(f, ", {slots} backend slots, {device_slots} device slots, API version {api_version}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_is_recognised_without_a_cpu_device() {
        for layout in LAYOUTS {
            let (buffer_type_slots, buffer_slots) = (layout.buffer_type.count(), layout.buffer.count());
            assert_eq!(Measurement { buffer_type_slots, buffer_slots, backend: None }.layout(), Some(layout));
        }
    }

    #[test]
    fn any_difference_from_a_known_layout_is_declined() {
        let known =
            BackendMeasurement { api_version: 3, device_slots: 15, slots: 16, graph_compute_slot: Some(12) };
        let layout = |buffer_slots, backend| {
            Measurement { buffer_type_slots: 8, buffer_slots, backend: Some(backend) }.layout()
        };
        assert!(layout(14, known).is_some());
        assert_eq!(layout(15, known), None);
        assert_eq!(layout(14, BackendMeasurement { api_version: 4, ..known }), None);
        assert_eq!(layout(14, BackendMeasurement { device_slots: 16, ..known }), None);
        assert_eq!(layout(14, BackendMeasurement { slots: 17, ..known }), None);
        assert_eq!(layout(14, BackendMeasurement { graph_compute_slot: Some(11), ..known }), None);
    }
}
