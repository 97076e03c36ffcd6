//! The first-use check of the kernels that have been compiled and simulated, but never run on AMD's hardware.
//!
//! Each configuration has a verdict of its own, from cases that depend on nothing else. So a plan is the same whatever
//! was planned before it, and whether or not the verdicts came from the cache.

mod cases;
mod compare;
mod data;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

pub use self::cases::{Case, cases, is_checked};
use super::*;
use crate::jit::sources::Sources;
use crate::jit::{Kernel, build_of, digest};

/// Whether an AMD card runs the kernels that need a first-use check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AmdKernels {
    /// Those that pass it.
    #[default]
    Checked,
    /// None, so that only the vector kernels run.
    Vector,
    /// All, with no check.
    Unchecked,
    /// All, after a check whose verdict is only recorded. It shows a test how a kernel fails.
    Forced,
}

/// The outcome of one kernel's check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It may run.
    Passed,
    /// With the first wrong value, or because it crashed or hung an earlier process.
    Failed(String),
    /// With the error that stopped the check. That may not recur, so this verdict is never cached.
    Undecided(String),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("passed its first-use check"),
            Self::Failed(why) => write!(f, "failed its first-use check ({why})"),
            Self::Undecided(why) => write!(f, "could not be checked ({why})"),
        }
    }
}

/// One device's verdicts. They never change, so neither do its kernels and their bits.
pub(super) struct Checks {
    mode: OnceLock<AmdKernels>,
    /// A thread waits only for the kernels that it wants.
    verdicts: Mutex<HashMap<Kernel, Arc<OnceLock<Verdict>>>>,
    /// What every cached verdict depends on.
    origin: OnceLock<String>,
    warning: Once,
}

impl Checks {
    pub fn new() -> Self {
        Self {
            mode: OnceLock::new(),
            verdicts: Mutex::default(),
            origin: OnceLock::new(),
            warning: Once::new(),
        }
    }

    fn verdicts(&self) -> MutexGuard<'_, HashMap<Kernel, Arc<OnceLock<Verdict>>>> {
        self.verdicts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Gpu {
    /// It has no effect once the device has been described or has planned.
    #[doc(hidden)]
    pub fn choose_amd_kernels(&self, mode: AmdKernels) {
        _ = self.checks.mode.set(mode);
    }

    pub(super) fn amd_kernels(&self) -> AmdKernels {
        match self.card.target.vendor() {
            Vendor::Amd => *self.checks.mode.get_or_init(AmdKernels::default),
            Vendor::Nvidia => AmdKernels::Unchecked,
        }
    }

    /// Whether all the kernels that `launcher` depends on [may run](Self::may_run).
    #[doc(hidden)]
    pub fn approves(&self, launcher: &dyn Launcher) -> bool {
        self.amd_kernels() == AmdKernels::Unchecked
            || launcher.kernels().iter().chain(&launcher.alternatives()).all(|kernel| self.may_run(kernel))
    }

    /// This compiles and checks a kernel that needs a verdict and has none.
    #[doc(hidden)]
    pub fn may_run(&self, kernel: &Kernel) -> bool {
        let mode = self.amd_kernels();
        if mode == AmdKernels::Unchecked || !is_checked(kernel) {
            return true;
        }
        let slot = self.checks.verdicts().entry(kernel.clone()).or_default().clone();
        *slot.get_or_init(|| self.decide(kernel)) == Verdict::Passed || mode == AmdKernels::Forced
    }

    fn decide(&self, kernel: &Kernel) -> Verdict {
        let verdict = self.cached_verdict(kernel).unwrap_or_else(|| {
            let outcome = self.check(kernel);
            if let Ok(mismatch) = &outcome {
                let text = mismatch.as_deref().unwrap_or_default();
                self.functions.jit.cache.write_verdict(&self.verdict_key(kernel), text.as_bytes());
            }
            outcome.map_or_else(
                |error| Verdict::Undecided(error.to_string()),
                |mismatch| mismatch.map_or(Verdict::Passed, Verdict::Failed),
            )
        });
        let (mut level, mut advice) = (log::Level::Info, "");
        if verdict != Verdict::Passed && self.amd_kernels() == AmdKernels::Checked {
            self.checks.warning.call_once(|| level = log::Level::Warn);
            advice = ", so slower vector kernels run in its place; please report this with the output of `gyre report`";
        }
        log::log!(level, "{}: kernel {} {verdict}{advice}", self.info.name, kernel.name());
        verdict
    }

    /// The first mismatch in the kernel's cases, if there is one.
    fn check(&self, kernel: &Kernel) -> Result<Option<String>, Error> {
        let cases = cases(&self.card.target, kernel);
        if cases.is_empty() {
            return Err(self.context.error("no small case selects it"));
        }
        let key = self.verdict_key(kernel);
        cases
            .into_iter()
            .map(|case| compare::mismatch(self, case, &key))
            .find_map(Result::transpose)
            .transpose()
    }

    fn verdict_key(&self, kernel: &Kernel) -> String {
        let origin = self.checks.origin.get_or_init(|| {
            let (card, driver) = (&self.card, &self.context.driver);
            digest([
                env!("CARGO_PKG_VERSION").to_owned(),
                Sources::embedded().digest(),
                format!("{} {} {}", card.description, card.target, card.sm_count),
                driver.describe(),
                build_of(&os::file_of(driver.api.init as usize).unwrap_or_default()),
                self.functions.jit.origin(),
            ])
        });
        digest([origin, &format!("{kernel:?}")])
    }

    /// An entry holds the mismatch, and is empty if there was none.
    fn cached_verdict(&self, kernel: &Kernel) -> Option<Verdict> {
        let text =
            String::from_utf8(self.functions.jit.cache.read_verdict(&self.verdict_key(kernel))?).ok()?;
        Some(if text.is_empty() { Verdict::Passed } else { Verdict::Failed(text) })
    }

    /// The verdicts that this device has reached or the cache holds, by the kernel's name. This checks nothing.
    #[doc(hidden)]
    pub fn verdicts(&self) -> BTreeMap<String, Verdict> {
        if self.card.target.vendor() != Vendor::Amd {
            return BTreeMap::new();
        }
        let known = |kernel: Kernel| {
            let own = self.checks.verdicts().get(&kernel).and_then(|slot| slot.get().cloned());
            Some((kernel.name(), own.or_else(|| self.cached_verdict(&kernel))?))
        };
        ops::catalog(&self.card.target).into_iter().filter(is_checked).filter_map(known).collect()
    }

    /// None for a card whose kernels need no check.
    pub(super) fn describe_checks(&self) -> Option<String> {
        (self.card.target.vendor() == Vendor::Amd).then_some(())?;
        let verdicts = self.verdicts();
        let names = |is_chosen: fn(&Verdict) -> bool| -> Vec<&str> {
            verdicts.iter().filter(|(_, verdict)| is_chosen(verdict)).map(|(name, _)| &**name).collect()
        };
        let mut text = format!("{} passed so far", names(|it| *it == Verdict::Passed).len());
        for (label, names) in [
            ("FAILED", names(|it| matches!(it, Verdict::Failed(_)))),
            ("could not be checked", names(|it| matches!(it, Verdict::Undecided(_)))),
        ] {
            if !names.is_empty() {
                text += &format!("; {label}: {}", names.join(", "));
            }
        }
        Some(match self.amd_kernels() {
            AmdKernels::Checked => text,
            AmdKernels::Vector => text + "; only the vector kernels run",
            AmdKernels::Unchecked | AmdKernels::Forced => text + "; kernels run whatever their verdict",
        })
    }
}
