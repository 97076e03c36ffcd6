//! A stream with its BLAS session, which is all that a launcher needs.

use std::ops::{Deref, DerefMut};

use super::*;
use crate::blas::{Element, Session};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::runtime::stream::{Geometry, Launch, Stream, TensorMap, TmaLayout};

/// The launches of one step.
pub(super) struct LaunchLog {
    pub launches: Vec<Launch>,
    /// Whether the vendor's BLAS has started kernels too, which are not listed.
    pub used_blas: bool,
}

/// A stream that can also call the vendor's BLAS.
pub struct GpuStream {
    /// Before the stream, to which its handle may refer.
    session: Option<Session>,
    stream: Stream,
    blas: Arc<Blas>,
    used_blas: bool,
}

impl GpuStream {
    pub(super) fn open(gpu: &Gpu) -> Result<Self, Error> {
        let stream = Stream::open(&gpu.context, &gpu.card.target, &gpu.functions)?;
        Ok(Self { session: None, stream, blas: gpu.blas.clone(), used_blas: false })
    }

    /// The inner error is the library's reason for not starting `gemm`.
    pub(super) fn blas(&mut self, gemm: Gemm) -> Result<Result<(), String>, Error> {
        self.stream.begin_work()?;
        let _current = self.stream.context.enter()?;
        let started = self.blas.gemm(&mut self.session, self.stream.handle, gemm);
        self.used_blas |= started.is_ok();
        Ok(started)
    }

    /// Calls `launch`, and returns the launches that it made.
    pub(super) fn logged(
        &mut self,
        launch: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<LaunchLog, Error> {
        (self.stream.log, self.used_blas) = (Some(Vec::new()), false);
        let launched = launch(self);
        let launches = self.stream.log.take().unwrap_or_default();
        launched.map(|()| LaunchLog { launches, used_blas: self.used_blas })
    }

    /// Calls `launch`, waits for its work, and returns the GPU time that this took. Call [`Stream::prepare`] first, or
    /// the time includes compiling.
    pub fn time(&mut self, launch: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<Duration, Error> {
        let (start, end) = (GpuEvent::timed(&self.context)?, GpuEvent::timed(&self.context)?);
        self.record(&start)?;
        launch(self)?;
        self.record(&end)?;
        self.synchronize()?;
        end.since(&start)
    }
}

impl Deref for GpuStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl DerefMut for GpuStream {
    fn deref_mut(&mut self) -> &mut Stream {
        &mut self.stream
    }
}

impl Dispatch for GpuStream {
    fn launch_bytes(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster: Option<[u32; 3]>,
        args: &[u8],
    ) -> Result<(), Error> {
        self.stream.launch_bytes(kernel, geometry, cluster, args)
    }

    fn encode_map(&mut self, layout: &TmaLayout<'_>) -> Result<TensorMap, Error> {
        self.stream.encode_map(layout)
    }

    fn resident_clusters(&mut self, kernel: &Kernel, geometry: Geometry, size: u32) -> Result<u32, Error> {
        self.stream.resident_clusters(kernel, geometry, size)
    }

    fn may_have_blas(&self, input: Element) -> bool {
        self.blas.may_support(input)
    }

    fn try_blas(&mut self, gemm: Gemm) -> Result<bool, Error> {
        let declined = self.blas(gemm)?.err();
        self.blas.gemm_counts[usize::from(declined.is_some())].fetch_add(1, Ordering::Relaxed);
        if let Some(reason) = &declined {
            log::debug!("{}: our own kernel takes a GEMM: {reason}", self.context.name);
        }
        Ok(declined.is_none())
    }
}
