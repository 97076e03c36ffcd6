//! `gyre doctor`: what gyre finds on this machine, and the fix for what it lacks.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use gyre::{BadSetting, Device, Settings};
use gyre_conformance::{Linear, Loaded};
use gyre_gpu::device::diagnostics::diagnose_host;

use crate::devices::{self, print_detail};
use crate::host::{Family, Host};
use crate::tiers::tiers;
use crate::{flash_attention, plugin};

/// Parts of the lines in which the plugin or a loader gives up, each with its fix.
const KNOWN_ERRORS: [(&str, &str); 5] = [
    (
        "does not export",
        "build the host with -DBUILD_SHARED_LIBS=ON, and stable-diffusion.cpp with -DSD_BUILD_SHARED_GGML_LIB=ON too",
    ),
    ("is unknown to gyre", "use a host with one of the ggml releases that gyre knows, or a newer gyre"),
    ("two copies of ggml", "load a second copy of the plugin's file into the other ggml"),
    ("error while loading shared libraries", "name the folder of the host's libraries in LD_LIBRARY_PATH"),
    ("failed to load", "build gyre on this machine, or in the host's container"),
];

/// Parts of the plugin's lines on a ggml with operator extensions. It says neither of any other.
const SERVES_EXTENSIONS: &str = "operator extensions, which gyre serves";
const UNKNOWN_EXTENSIONS: &str = "operator extensions are of a revision that gyre does not know";

#[derive(clap::Args)]
pub struct Args {
    /// A host to check too, such as llama-server or ./sd-cli. It is started without the arguments after
    /// it, and does no work
    #[arg(trailing_var_arg = true)]
    host: Vec<OsString>,
}

/// Prints findings, and counts those that need a fix.
#[derive(Default)]
struct Report {
    faults: usize,
}

impl Report {
    fn fault(&mut self, subject: &str, state: impl Display, fix: &str) {
        self.faults += 1;
        print_detail((subject, format!("FAULT: {state}")));
        print_detail(("", format!("fix: {fix}")));
    }
}

pub fn run(args: &Args, settings: &Settings, mistakes: &[BadSetting]) -> Result<()> {
    let mut report = Report::default();
    // The report says all that the warnings would.
    if settings.log == log::LevelFilter::Warn {
        log::set_max_level(log::LevelFilter::Error);
    }
    println!("gyre {}", env!("CARGO_PKG_VERSION"));
    let plugin = plugin::find();
    match &plugin {
        Ok(plugin) => print_detail(("plugin", plugin.display().to_string())),
        Err(error) => report.fault("plugin", error, "build or install the whole of gyre"),
    }
    for mistake in mistakes {
        report.fault("setting", mistake, "correct it or unset it");
    }
    // It may be the user's own, so it is no fault.
    for name in unknown_variables() {
        print_detail(("setting", format!("{name} is set, but gyre has no such setting")));
    }
    for finding in diagnose_host(&settings.gpu) {
        match finding.remedy {
            Some(fix) if finding.is_fault => report.fault(&finding.subject, finding.state, fix),
            Some(fix) => print_detail((&finding.subject, format!("{}; {fix}", finding.state))),
            None => print_detail((&finding.subject, finding.state)),
        }
    }

    let found = gyre::devices(settings);
    for name in settings.devices.iter().flatten() {
        if found.iter().all(|device| device.info().name != *name) {
            report.fault(
                "setting",
                format!("GYRE_DEVICES names {name}, which is not here"),
                "correct it or unset it",
            );
        }
    }
    for device in &found {
        check_device(&**device, settings, &mut report);
    }
    if let (Ok(plugin), Some(best), false) = (&plugin, found.first(), args.host.is_empty()) {
        check_host(&Host::new(&args.host), plugin, &best.info().name, &mut report);
    }
    ensure!(report.faults == 0, "faults found: {}", report.faults);
    println!("No fault found.");
    Ok(())
}

/// The variables that look like settings and are none, such as a misspelt one.
fn unknown_variables() -> impl Iterator<Item = String> {
    let known = Settings::variables();
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    names.filter(move |name| name.to_ascii_uppercase().starts_with("GYRE_") && !known.contains(name))
}

fn check_device(device: &dyn Device, settings: &Settings, report: &mut Report) {
    devices::describe(device);
    let tiers: Vec<_> = tiers(device, settings).into_iter().map(|tier| tier.name).collect();
    print_detail(("tiers", tiers.join(", ")));
    let self_test = || -> Result<String> {
        let problem = Linear::new([24, 256, 32], 256).problem(&mut Rng::with_seed(1))?;
        Ok(Loaded::verified(device, &problem)?.step.plan().route())
    };
    match self_test() {
        Ok(route) => print_detail(("self-test", format!("a ConvRot layer is exact ({route})"))),
        Err(error) => report.fault("self-test", error, "`gyre test-ops --tiers` shows which kernels work"),
    }
}

fn check_host(host: &Host, plugin: &Path, device: &str, report: &mut Report) {
    println!("{}", host.name());
    let printed = match host.probe(plugin, device) {
        Ok(printed) => printed,
        Err(error) => {
            return report.fault(
                "program",
                error,
                "put the host on PATH, or give its path, such as build/bin/llama-server",
            );
        }
    };
    // A host that hides ggml's log still lists its devices.
    let has_device =
        |line: &str| line.contains(&format!("offering {device}")) || line.trim().starts_with(device);
    let known_error = printed.lines().find_map(|line| {
        KNOWN_ERRORS.iter().find(|(sign, _)| line.contains(sign)).map(|(_, fix)| (line.trim(), fix))
    });
    if printed.lines().any(has_device) {
        print_detail(("plugin", format!("loads, and offers {device}")));
        if host.family == Family::StableDiffusion {
            check_stable_diffusion(host, plugin, &printed, report);
        } else {
            print_detail(("start it with", format!("gyre run -- {} ...", host.name())));
        }
    } else if let Some((line, fix)) = known_error {
        report.fault("plugin", line, fix);
    } else {
        let fix = match host.family {
            Family::StableDiffusion => {
                "stable-diffusion.cpp loads no plugin when its CPU backend is linked in: take an official release, or \
                 build a current one with -DSD_BUILD_SHARED_LIBS=ON -DSD_BUILD_SHARED_GGML_LIB=ON \
                 -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF"
            }
            Family::Unknown => {
                "gyre does not know this host, which may load plugins only later: run it with GYRE_LOG=info, and \
                 if gyre says nothing, have it call ggml_backend_load_all"
            }
            _ => "build a current one with -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF",
        };
        report.fault("plugin", "the host did not load it", fix);
    }
}

/// Says which generation a stable-diffusion.cpp is, given what it `printed` as it loaded the plugin.
fn check_stable_diffusion(host: &Host, plugin: &Path, printed: &str, report: &mut Report) {
    let has_option = match flash_attention::is_offered(host, plugin) {
        Ok(has_option) => has_option,
        Err(error) => return report.fault("program", error, "name the host's own program, such as ./sd-cli"),
    };
    let generation = |text: &str| print_detail(("generation", text.into()));
    let int8 = |text: &str| print_detail(("INT8 ConvRot", text.into()));
    if printed.contains(UNKNOWN_EXTENSIONS) {
        generation("the newer, with operator extensions");
        report.fault(
            "INT8 ConvRot",
            "stays on the host's CPU, as gyre does not know this revision of the extensions",
            "use a newer gyre or an earlier host; until then, run a floating-point file with GYRE_PRECISION=int8",
        );
    } else if printed.contains(SERVES_EXTENSIONS) {
        generation("the newer, with operator extensions");
        int8("runs on gyre");
    } else if !has_option {
        generation("the older, with no operator extensions");
        int8("runs on gyre, unless the host is from before INT8 or is built on upstream ggml");
    } else if printed.contains("gyre: offering") {
        generation("the newer, but its ggml has no operator extensions");
        int8(
            "does not load if the host is built with -DSD_USE_UPSTREAM_GGML=ON; an official release loads it",
        );
    } else {
        generation("the newer, going by its options");
        int8("not known, as the host hides gyre's log; a run with GYRE_LOG=info and -v tells");
    }
    let rest = if has_option { "... (which adds --flash-attn on)" } else { "--diffusion-fa ..." };
    print_detail(("start it with", format!("gyre run -- {} {rest}", host.name())));
}
