//! Runs a split: the part of a graph that ggml's scheduler assigns to one backend.

pub mod cross_device;
pub mod host_fallback;
pub mod in_place;
pub mod split;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};

use gyre_graph::{BUFFER_ALIGNMENT, Buffer, Device, Error, Graph, Operand, Queue, Step, Value, Workspace};

use crate::ggml::abi::{self, GGML_MAX_SRC};
use crate::ggml::host::{Tensor, UseCounts, ggml};
use crate::ggml::memory::Memory;
