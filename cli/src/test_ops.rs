//! `gyre test-ops`: each device against the reference.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gyre::{Device, DeviceKind, Settings};
use gyre_harness::{Case, Failure, cases};

use crate::devices;

#[derive(Clone, Copy, ValueEnum)]
enum Size {
    /// Ragged shapes and hard values only
    Small,
    /// Also whole layers
    Medium,
    /// Also tensors of several gigabytes, for a card with 16 GB and a host with 32
    Large,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names hold this text
    filter: Option<String>,
    /// The largest cases to run
    #[arg(long, value_enum, default_value_t = Size::Medium)]
    size: Size,
    /// Makes the data
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// List the cases that pass too, with their routes
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let largest = match args.size {
        Size::Small => gyre_harness::Size::Small,
        Size::Medium => gyre_harness::Size::Medium,
        Size::Large => gyre_harness::Size::Large,
    };
    let filter = args.filter.as_deref().unwrap_or_default();
    let mut chosen = cases();
    chosen.retain(|case| case.size <= largest && case.name.contains(filter));
    ensure!(!chosen.is_empty(), "no case of this size has `{filter}` in its name");

    println!("gyre {}, seed {}", env!("CARGO_PKG_VERSION"), args.seed);
    let devices = devices::find(settings)?;
    let failures: usize = devices.iter().map(|device| test(&**device, &chosen, args)).sum();
    if devices.iter().all(|device| device.info().kind != DeviceKind::Gpu) {
        println!("No GPU was tested. If there should be one, GYRE_LOG=debug says why it is not used.");
    }
    ensure!(failures == 0, "{failures} of the cases failed");
    Ok(())
}

/// Returns how many cases failed.
fn test(device: &dyn Device, cases: &[Case], args: &Args) -> usize {
    devices::describe(device);
    let known = device.details();
    let (mut passed, mut refused, mut failed) = (0, 0, 0);
    for case in cases {
        let (count, verdict, detail) = match case.run(device, args.seed) {
            Ok(route) => (&mut passed, "passed", route),
            Err(Failure::Refused(why)) => (&mut refused, "refused", why.to_string()),
            Err(failure) => (&mut failed, "FAILED", failure.to_string()),
        };
        *count += 1;
        if args.verbose || verdict == "FAILED" {
            println!("  {verdict:<7} {}: {detail}", case.name);
        }
    }
    // A right result does not show that the vendor's library made it, but these counts do.
    device.details().into_iter().filter(|detail| !known.contains(detail)).for_each(devices::print_detail);
    println!("{}: {passed} passed, {refused} refused by the gate, {failed} failed", device.info().name);
    failed
}
