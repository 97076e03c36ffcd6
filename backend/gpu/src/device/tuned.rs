//! A card's results of `gyre tune`, as a file in the cache folder.
//!
//! The card names the file, so cards of one model share it. Its first line names the build that measured, so that
//! after an upgrade it is found and reported as stale.

use std::io;
use std::path::PathBuf;

use super::*;
use crate::jit::digest;
use crate::jit::sources::Sources;

/// What the cache held for a card when its props were made.
pub(super) enum Stored {
    Absent,
    /// With what is wrong with the file.
    Ignored(String),
    Used(Tuned),
}

impl Gpu {
    fn tuned_key(&self) -> String {
        let Card { description, target, sm_count, .. } = &self.card;
        let level = target.held_level().map(|level| level.to_string()).unwrap_or_default();
        // With only the vector kernels, other candidates compete.
        let kernels = (self.amd_kernels() == AmdKernels::Vector).then(|| "vector".into());
        digest(
            [description.clone(), target.to_string(), level, sm_count.to_string()].into_iter().chain(kernels),
        )
    }

    /// The first line. It changes with the release, the kernels, and the table that INT8 rates are scaled to.
    fn tuned_header(&self) -> String {
        let tilings = format!("{:?}", self.card.target.caps().tuning.int8_tilings);
        format!("gyre {} {}\n", env!("CARGO_PKG_VERSION"), digest([Sources::embedded().digest(), tilings]))
    }

    /// The results that the cache holds now, which need not be those in [`Self::props`]. The error says why a file
    /// cannot be used.
    #[doc(hidden)]
    pub fn read_tuned(&self) -> Result<Option<Tuned>, String> {
        let read = self.functions.jit.cache.read_tuned(&self.tuned_key());
        let Some(bytes) = read.map_err(|error| error.to_string())? else { return Ok(None) };
        let text = str::from_utf8(&bytes).ok().and_then(|text| text.strip_prefix(&self.tuned_header()));
        let tuned = text.and_then(|text| Tuned::parse(text, self.card.target.caps().tuning));
        tuned.map(Some).ok_or_else(|| "they are from another version of gyre".into())
    }

    /// Stores results for the devices that are opened later, and returns their file.
    #[doc(hidden)]
    pub fn write_tuned(&self, tuned: &Tuned) -> io::Result<PathBuf> {
        let text = format!("{}{tuned}", self.tuned_header());
        self.functions.jit.cache.write_tuned(&self.tuned_key(), text.as_bytes())
    }

    /// Removes the stored results, and returns whether there were any.
    #[doc(hidden)]
    pub fn forget_tuned(&self) -> io::Result<bool> {
        self.functions.jit.cache.remove_tuned(&self.tuned_key())
    }

    /// A plan that runs `launcher`, which must have been made for `signature`, whatever the planners would choose.
    #[doc(hidden)]
    pub fn plan_with(&self, signature: &Signature, launcher: Box<dyn Launcher>) -> Arc<dyn Plan> {
        Arc::new(GpuPlan::new(self.context.clone(), signature.clone(), Some(launcher)))
    }

    /// The vendor's library that serves this card, or why none does.
    #[doc(hidden)]
    pub fn find_blas(&self) -> Result<BlasLibrary, String> {
        self.blas.find()
    }

    /// The file is read once, so that a device never changes its kernels, and with them its bits.
    fn stored(&self) -> &Stored {
        self.stored.get_or_init(|| match self.read_tuned() {
            Ok(tuned) => tuned.map_or(Stored::Absent, Stored::Used),
            Err(why) => {
                log::warn!(
                    "{}: the tuning results are ignored, as {why}; run `gyre tune` again",
                    self.info.name
                );
                Stored::Ignored(why)
            }
        })
    }

    /// What the planners get. A route that the user names outranks a measured one.
    pub(super) fn tuned(&self) -> Tuned {
        let Stored::Used(tuned) = self.stored() else { return Tuned::default() };
        let mut tuned = tuned.clone();
        tuned.int8_uses_blas.take_if(|_| self.preference != Int8Preference::Auto);
        tuned
    }

    pub(super) fn describe_tuned(&self) -> String {
        match (self.stored(), self.props().tuned.int8_uses_blas) {
            (Stored::Absent, _) => "no".into(),
            (Stored::Ignored(why), _) => format!("no: the results are ignored, as {why}"),
            (Stored::Used(_), None) => "yes".into(),
            (Stored::Used(_), Some(true)) => "yes, and large INT8 GEMMs use blas".into(),
            (Stored::Used(_), Some(false)) => format!("yes, and INT8 GEMMs use {}", self.props().own_route),
        }
    }
}
