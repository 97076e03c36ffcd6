//! The simulated cards' limits, from the vendors' published tables.

use gyre_gpu::arch::Vendor;

const KIB: usize = 1024;

#[derive(Clone, Debug)]
pub(super) struct Card {
    pub vendor: Vendor,
    /// As the driver reports it, with AMD's feature flags.
    pub target: String,
    /// Shared memory that a block may use by default.
    pub shared_per_block: usize,
    /// Shared memory that a block may use after opting in.
    pub shared_opt_in: usize,
}

impl Card {
    pub fn new(target: &str) -> Self {
        let (vendor, per_block, opt_in) = match target.strip_prefix("sm_") {
            None => (Vendor::Amd, 64, 64),
            Some(level) => {
                let opt_in = match level.parse().expect("a level such as sm_86") {
                    0..=62 => 48,
                    70..=72 => 96,
                    75 => 64,
                    80 | 87 => 163,
                    90..=119 => 227,
                    _ => 99,
                };
                (Vendor::Nvidia, 48, opt_in)
            }
        };
        Self {
            vendor,
            target: target.to_owned(),
            shared_per_block: per_block * KIB,
            shared_opt_in: opt_in * KIB,
        }
    }

    /// The target without feature flags.
    pub fn processor(&self) -> &str {
        self.target.split(':').next().unwrap_or_default()
    }
}
