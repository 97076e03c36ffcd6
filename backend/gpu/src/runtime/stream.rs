//! Streams and kernel launches.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;

use bytemuck::Zeroable;

use super::*;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::runtime::event::GpuEvent;
use crate::runtime::functions::{Function, Functions};
pub use crate::vendor::driver::TensorMap;
use crate::vendor::driver::{self as api, HopperApi, LaunchAttribute, LaunchConfig};

/// A launch configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// Blocks along x, y and z. The last two stop at 65535.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: u32,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

/// A tensor as TMA sees it, innermost axis first. Boxes read zeros past its edges.
#[derive(Debug)]
pub struct TmaLayout<'a> {
    /// A multiple of 16.
    pub address: u64,
    /// Of up to five axes, in elements.
    pub extents: &'a [u64],
    /// In multiples of 16 bytes, for each axis but the innermost.
    pub strides: &'a [u64],
    /// Of the box that one copy moves, each at most 256.
    pub box_extents: &'a [u32],
    /// If true, elements are 8-bit and boxes use the 128-byte swizzle. If false, they are 16-bit and not swizzled.
    pub is_swizzled: bool,
    /// Whether the L2 cache fetches 256 bytes at a time for it, and not 128.
    pub has_wide_promotion: bool,
}

/// A logged launch, with everything that a graph node needs.
pub(crate) struct Launch {
    pub entry: SendHandle,
    pub geometry: Geometry,
    pub cluster: Option<[u32; 3]>,
    pub uses_pdl: bool,
    pub args: Box<[u8]>,
}

/// One stream. It does not check addresses: the planners derive them from validated steps.
pub struct Stream {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: SendHandle,
    uses_pdl: bool,
    functions: Arc<Functions>,
    /// The functions that this stream has used, so that a launch never waits for another stream's compile.
    ready: HashMap<Kernel, Arc<Function>>,
    /// The maximum number of active clusters, by kernel, block size, shared bytes and cluster size.
    cluster_occupancy: HashMap<(Kernel, u32, u32, u32), u32>,
    /// Whether nothing was enqueued since the last synchronization. Hosts synchronize a dozen times per token.
    is_idle: Cell<bool>,
    /// The launches so far, while a graph is being built from them.
    pub(crate) log: Option<Vec<Launch>>,
}

impl Stream {
    pub(crate) fn open(
        context: &Arc<Context>,
        target: &Target,
        functions: &Arc<Functions>,
    ) -> Result<Self, Error> {
        Ok(Self {
            context: context.clone(),
            handle: context.enter()?.create_stream()?,
            uses_pdl: target.caps().pdl,
            functions: functions.clone(),
            ready: HashMap::new(),
            cluster_occupancy: HashMap::new(),
            is_idle: Cell::new(true),
            log: None,
        })
    }

    /// Loads `kernels`, compiling in parallel those that need it. A launch would load them one by one.
    pub fn prepare(&mut self, kernels: &[Kernel]) -> Result<(), Error> {
        let missing: Vec<_> = kernels.iter().filter(|&kernel| !self.ready.contains_key(kernel)).collect();
        if !missing.is_empty() {
            let functions = self.functions.get(&missing)?;
            self.ready.extend(missing.into_iter().cloned().zip(functions));
        }
        Ok(())
    }

    /// Whether it holds more generated kernels than a card keeps loaded.
    pub(crate) fn exceeds_kernel_limit(&self) -> bool {
        self.functions.exceeds_limit(self.ready.keys())
    }

    /// Lets the card unload the generated kernels. No graph built from this stream's launches may remain.
    pub(crate) fn release_generated(&mut self) {
        self.ready.retain(|kernel, _| kernel.text().is_none());
    }

    fn function(&mut self, kernel: &Kernel) -> Result<Arc<Function>, Error> {
        if let Some(function) = self.ready.get(kernel) {
            return Ok(function.clone());
        }
        self.prepare(std::slice::from_ref(kernel))?;
        Ok(self.ready[kernel].clone())
    }

    /// Launches `kernel` with `args` as the bytes of its one argument.
    pub(crate) fn launch_bytes(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster: Option<[u32; 3]>,
        args: &[u8],
    ) -> Result<(), Error> {
        let function = self.function(kernel)?;
        if let Some(wanted) = function.argument_bytes.filter(|&wanted| wanted != args.len()) {
            let message =
                format!("kernel {} takes {wanted} bytes and was given {}", function.name, args.len());
            return Err(self.context.error(message));
        }
        self.begin_work()?;
        let current = self.context.enter()?;
        let entry = function.with_shared_memory(&current, geometry.shared_bytes)?;
        if let Some(log) = &mut self.log {
            let uses_pdl = self.uses_pdl;
            log.push(Launch { entry: SendHandle(entry), geometry, cluster, uses_pdl, args: args.into() });
        }
        let mut parameters = [args.as_ptr().cast_mut().cast::<c_void>()];
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        let status = if self.uses_pdl {
            let attributes = [
                LaunchAttribute::new(api::LAUNCH_PDL, &[1]),
                LaunchAttribute::new(api::LAUNCH_CLUSTER_DIM, &cluster.unwrap_or_default()),
            ];
            let config = self.config(geometry, &attributes[..1 + usize::from(cluster.is_some())]);
            // SAFETY: the function is loaded, and the driver copies the argument before it returns.
            unsafe { (self.hopper()?.launch)(&config, entry, parameters, extra) }
        } else {
            let Geometry { grid: [x, y, z], block, shared_bytes } = geometry;
            // SAFETY: as above.
            unsafe {
                (current.api().launch)(
                    entry,
                    x,
                    y,
                    z,
                    block,
                    1,
                    1,
                    shared_bytes,
                    self.handle.0,
                    parameters,
                    extra,
                )
            }
        };
        self.context.check(status, format_args!("launching kernel {} with {geometry:?}", function.name))
    }

    pub(crate) fn encode_map(&self, layout: &TmaLayout<'_>) -> Result<TensorMap, Error> {
        let &TmaLayout { address, extents, strides, box_extents, is_swizzled, has_wide_promotion } = layout;
        let [element, swizzle] = if is_swizzled {
            [api::TMA_U8, api::TMA_SWIZZLE_128B]
        } else {
            [api::TMA_U16, api::TMA_SWIZZLE_NONE]
        };
        let promotion =
            if has_wide_promotion { api::TMA_L2_PROMOTION_256B } else { api::TMA_L2_PROMOTION_128B };
        const ELEMENT_STRIDES: [u32; 5] = [1; 5];
        let axes = extents.len();
        assert!(axes <= ELEMENT_STRIDES.len() && strides.len() + 1 == axes && box_extents.len() == axes);
        let encode = self.hopper()?.encode_tensor_map;
        let _current = self.context.enter()?;
        let constant = |constant| self.context.constant(constant);
        let mut map = TensorMap::zeroed();
        // SAFETY: each list has an entry for each axis, but the strides, which leave out the innermost.
        let status = unsafe {
            encode(
                &mut map,
                constant(element),
                axes as u32,
                address,
                extents.as_ptr(),
                strides.as_ptr(),
                box_extents.as_ptr(),
                ELEMENT_STRIDES.as_ptr(),
                constant(api::TMA_INTERLEAVE_NONE),
                constant(swizzle),
                constant(promotion),
                constant(api::TMA_OOB_ZERO_FILL),
            )
        };
        let action = format_args!(
            "mapping {extents:?} at {address:#x}, {strides:?} apart, in boxes of {box_extents:?}"
        );
        self.context.check(status, action).map(|()| map)
    }

    /// How many clusters of `kernel` the card can hold at once. `cluster_size` must be the kernel's own, along
    /// x. The geometry's grid is not read.
    pub fn resident_clusters(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster_size: u32,
    ) -> Result<u32, Error> {
        let key = (kernel.clone(), geometry.block, geometry.shared_bytes, cluster_size);
        if let Some(&clusters) = self.cluster_occupancy.get(&key) {
            return Ok(clusters);
        }
        let query = self.hopper()?.resident_clusters;
        let function = self.function(kernel)?;
        let current = self.context.enter()?;
        let entry = function.with_shared_memory(&current, geometry.shared_bytes)?;
        let one_cluster = [cluster_size, 1, 1];
        let attribute = LaunchAttribute::new(api::LAUNCH_CLUSTER_DIM, &one_cluster);
        let config =
            self.config(Geometry { grid: one_cluster, ..geometry }, std::slice::from_ref(&attribute));
        let mut clusters = 0;
        // SAFETY: the function is loaded, and the configuration and its attribute outlive the call.
        let status = unsafe { query(&mut clusters, entry, &config) };
        self.context.check(status, format_args!("counting the clusters of kernel {}", function.name))?;
        if clusters < 1 {
            return Err(self
                .context
                .error(format_args!("no cluster of kernel {} fits the card", function.name)));
        }
        self.cluster_occupancy.insert(key, clusters.cast_unsigned());
        Ok(clusters.cast_unsigned())
    }

    /// Waits for everything that was started.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        if !self.is_idle.get() {
            // SAFETY: the stream is live.
            self.call("running kernels", |api, stream| unsafe { (api.stream_synchronize)(stream) })?;
            self.is_idle.set(true);
        }
        Ok(())
    }

    /// Marks the stream as busy, and waits for the pending uploads, which its work may read.
    pub(crate) fn begin_work(&self) -> Result<(), Error> {
        self.is_idle.set(false);
        self.context.uploads().finish(&self.context)
    }

    pub(crate) fn record(&self, event: &GpuEvent) -> Result<(), Error> {
        // SAFETY: the event and the stream are live.
        self.call("recording an event", |api, stream| unsafe { (api.event_record)(event.handle.0, stream) })
    }

    /// Makes one call to the driver, with the card current and this stream's handle.
    pub(crate) fn call(
        &self,
        action: &str,
        call: impl FnOnce(&DriverApi, Handle) -> Status,
    ) -> Result<(), Error> {
        self.begin_work()?;
        self.context.check(call(self.context.enter()?.api(), self.handle.0), action)
    }

    fn hopper(&self) -> Result<&HopperApi, Error> {
        match &self.context.driver.platform {
            Platform::Cuda { hopper: Some(api), .. } => Ok(api),
            _ => Err(self.context.error("the driver has no clusters or tensor maps")),
        }
    }

    /// The result points at `attributes`, which must outlive its use.
    fn config(&self, geometry: Geometry, attributes: &[LaunchAttribute]) -> LaunchConfig {
        LaunchConfig {
            grid: geometry.grid,
            block: [geometry.block, 1, 1],
            shared_bytes: geometry.shared_bytes,
            stream: self.handle.0,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        self.context.release(|_| unsafe { live_streams::destroy(&self.context, self.handle) });
    }
}
