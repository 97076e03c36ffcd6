//! Every environment variable that gyre reads.

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::PathBuf;

use gyre_cpu::{CpuOptions, Isa, MAX_THREADS};
use gyre_gpu::{AmdKernels, GpuOptions, Int8Preference};
use log::LevelFilter;

const SWITCH: [(&str, bool); 2] = [("on", true), ("off", false)];

/// How gyre finds and runs its devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How much the plugin and the command say. A Rust program sets up [`log`] itself.
    pub log: LevelFilter,
    /// Whether the user has chosen that level.
    #[doc(hidden)]
    pub log_is_set: bool,
    /// The devices to use, in upper case and best first; none leaves the choice to gyre.
    pub devices: Option<Vec<String>>,
    /// What may be done to a ggml host's weights.
    pub precision: Precision,
    /// Where the process writes a profile of all its programs when it exits. The first to be given counts.
    pub profile: Option<PathBuf>,
    /// For `GYRE_CPU`.
    pub cpu: CpuOptions,
    /// For the GPUs.
    pub gpu: GpuOptions,
    /// Whether nodes are fused.
    pub fusion: bool,
    /// Whether a GPU replays repeated work as a CUDA or HIP graph.
    pub graphs: bool,
    /// Whether an AMD card runs the kernels that need a first-use check.
    #[doc(hidden)]
    pub amd_kernels: AmdKernels,
    /// How many devices each card is offered as.
    pub devices_per_card: usize,
    /// Whether cards map each other's memory for the copies between them.
    pub peer_access: bool,
    /// Whether a GPU uploads a ggml host's weights ahead of the scheduler's request. With none, it does so for those in
    /// read-only memory, which the host cannot change meanwhile.
    pub prefetch: Option<bool>,
}

/// How much accuracy a ggml host's model may lose for speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// None beyond what the host's own backends lose.
    #[default]
    Default,
    /// F16, BF16 and Q8_0 linear weights are converted to ConvRot INT8.
    Int8,
}

/// A variable with a wrong value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable} is `{value}`, but must be {allowed}")]
pub struct BadSetting {
    variable: &'static str,
    value: String,
    allowed: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse(|_| None).0
    }
}

impl Settings {
    /// Reads the environment, and fails on the first wrong value.
    pub fn from_env() -> Result<Self, BadSetting> {
        let (settings, mistakes) = Self::from_env_or_default();
        mistakes.into_iter().next().map_or(Ok(settings), Err)
    }

    /// Reads the environment. A wrong value counts as unset and is returned, for a caller that must carry on.
    pub fn from_env_or_default() -> (Self, Vec<BadSetting>) {
        Self::parse(|variable| std::env::var_os(variable))
    }

    /// The name of every variable that is read.
    #[doc(hidden)]
    pub fn variables() -> Vec<String> {
        let names = RefCell::new(Vec::new());
        Self::parse(|name| {
            names.borrow_mut().push(name.to_owned());
            None
        });
        names.into_inner()
    }

    fn parse(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Vec<BadSetting>) {
        let mut reader = Reader { lookup: &lookup, mistakes: Vec::new() };
        let levels = [LevelFilter::Error, LevelFilter::Warn, LevelFilter::Info, LevelFilter::Debug];
        let int8_kernels = [
            ("auto", Int8Preference::Auto),
            ("tensor", Int8Preference::Tensor),
            ("blas", Int8Preference::Blas),
            ("dp4a", Int8Preference::Dp4a),
        ];
        let amd_kernels = [
            ("checked", AmdKernels::Checked),
            ("vector", AmdKernels::Vector),
            ("unchecked", AmdKernels::Unchecked),
        ];
        let log = reader.choice("GYRE_LOG", &levels.map(|level| (level.as_str(), level)));
        let forces_mmq = lookup("GGML_CUDA_FORCE_I8_MMQ").is_some();
        let settings = Self {
            log: log.unwrap_or(LevelFilter::Warn),
            log_is_set: log.is_some(),
            devices: reader.value("GYRE_DEVICES", "a list such as GYRE0,GYRE1,GYRE_CPU", device_names),
            precision: reader
                .choice("GYRE_PRECISION", &[("default", Precision::Default), ("int8", Precision::Int8)])
                .unwrap_or_default(),
            profile: reader.profile("GYRE_PROFILE"),
            cpu: CpuOptions {
                isa_cap: reader.choice("GYRE_CPU_ISA", &Isa::ALL.map(|isa| (isa.to_string(), isa))),
                threads: reader.value("GYRE_THREADS", &format!("a number from 1 to {MAX_THREADS}"), |text| {
                    text.parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads))
                }),
            },
            gpu: GpuOptions {
                int8_gemm: match reader.choice("GYRE_INT8_GEMM", &int8_kernels).unwrap_or_default() {
                    Int8Preference::Auto if forces_mmq => Int8Preference::Dp4a,
                    asked => asked,
                },
                isa_cap: reader.choice(
                    "GYRE_GPU_ISA",
                    &[
                        ("sm_61", 61),
                        ("sm_75", 75),
                        ("sm_80", 80),
                        ("sm_86", 86),
                        ("sm_89", 89),
                        ("sm_120", 120),
                    ],
                ),
                cache_dir: reader.path("GYRE_CACHE_DIR"),
                bundle_dir: reader.path("GYRE_BUNDLE_DIR"),
                library_dir: reader.path("GYRE_GPU_LIBRARIES"),
            },
            fusion: reader.choice("GYRE_FUSION", &SWITCH).unwrap_or(true),
            graphs: reader.choice("GYRE_GRAPHS", &SWITCH).unwrap_or(true),
            amd_kernels: reader.choice("GYRE_AMD_KERNELS", &amd_kernels).unwrap_or_default(),
            devices_per_card: reader
                .choice("GYRE_DEVICES_PER_CARD", &[1, 2, 3, 4].map(|count| (count.to_string(), count)))
                .unwrap_or(1),
            peer_access: reader.choice("GYRE_PEER_ACCESS", &SWITCH).unwrap_or(false),
            prefetch: reader
                .choice("GYRE_PREFETCH", &[("auto", None), ("on", Some(true)), ("off", Some(false))])
                .flatten(),
        };
        (settings, reader.mistakes)
    }
}

fn device_names(text: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for name in text.split(',').map(|name| name.trim().to_ascii_uppercase()).filter(|name| !name.is_empty()) {
        let suffix = name.strip_prefix("GYRE")?;
        if suffix != "_CPU" && suffix.parse::<u16>().is_err() {
            return None;
        }
        if !names.contains(&name) {
            names.push(name);
        }
    }
    (!names.is_empty()).then_some(names)
}

/// Reads variables, for which empty means unset, and collects the mistakes.
struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    mistakes: Vec<BadSetting>,
}

impl Reader<'_> {
    fn path(&self, variable: &str) -> Option<PathBuf> {
        (self.lookup)(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// A profile is written at the exit, which is too late to learn that it cannot be.
    fn profile(&mut self, variable: &'static str) -> Option<PathBuf> {
        let file = self.path(variable)?;
        let Err(error) = crate::profile::check(&file) else { return Some(file) };
        let (value, allowed) = (file.display().to_string(), format!("a file that can be written ({error})"));
        self.mistakes.push(BadSetting { variable, value, allowed });
        None
    }

    fn value<T>(
        &mut self,
        variable: &'static str,
        allowed: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = (self.lookup)(variable)?.to_string_lossy().trim().to_owned();
        let parsed = parse(&value);
        if parsed.is_none() && !value.is_empty() {
            self.mistakes.push(BadSetting { variable, value, allowed: allowed.to_owned() });
        }
        parsed
    }

    fn choice<T: Copy>(&mut self, variable: &'static str, choices: &[(impl AsRef<str>, T)]) -> Option<T> {
        let names: Vec<String> = choices.iter().map(|(name, _)| name.as_ref().to_ascii_lowercase()).collect();
        self.value(variable, &format!("one of {}", names.join(", ")), |text| {
            choices.iter().find(|(name, _)| name.as_ref().eq_ignore_ascii_case(text)).map(|&(_, value)| value)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
        let (settings, mistakes) = Settings::parse(|wanted| {
            variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.into())
        });
        (settings, mistakes.iter().map(BadSetting::to_string).collect())
    }

    #[test]
    fn case_spaces_and_empty_values_are_forgiven() {
        let (settings, mistakes) = parse(&[
            ("GYRE_LOG", " Debug"),
            ("GYRE_DEVICES", "gyre1, GYRE_CPU,GYRE1,"),
            ("GYRE_THREADS", ""),
            ("GYRE_CACHE_DIR", ""),
            ("GYRE_GPU_ISA", "sm_75"),
        ]);
        assert_eq!(mistakes, [""; 0]);
        assert_eq!(settings.log, LevelFilter::Debug);
        assert_eq!(settings.devices.unwrap(), ["GYRE1", "GYRE_CPU"]);
        assert_eq!(
            (settings.cpu.threads, settings.gpu.cache_dir, settings.gpu.isa_cap),
            (None, None, Some(75))
        );
    }

    #[test]
    fn a_wrong_value_lists_the_right_ones_and_counts_as_unset() {
        let (settings, mistakes) =
            parse(&[("GYRE_DEVICES", "CUDA0"), ("GYRE_THREADS", "0"), ("GYRE_INT8_GEMM", "fast")]);
        assert_eq!(
            mistakes,
            [
                "GYRE_DEVICES is `CUDA0`, but must be a list such as GYRE0,GYRE1,GYRE_CPU",
                "GYRE_THREADS is `0`, but must be a number from 1 to 512",
                "GYRE_INT8_GEMM is `fast`, but must be one of auto, tensor, blas, dp4a",
            ]
        );
        assert_eq!((settings.devices, settings.gpu.int8_gemm), (None, Int8Preference::Auto));
    }

    #[test]
    fn a_profile_that_cannot_be_written_counts_as_unset() {
        let folder = tempfile::tempdir().unwrap();
        let (settings, mistakes) = parse(&[("GYRE_PROFILE", folder.path().to_str().unwrap())]);
        assert_eq!((settings.profile, mistakes.len()), (None, 1));
        assert!(mistakes[0].contains("must be a file that can be written"), "{mistakes:?}");
    }

    #[test]
    fn ggmls_switch_forces_dp4a_unless_our_own_names_a_kernel() {
        let preference =
            |ours| parse(&[("GGML_CUDA_FORCE_I8_MMQ", "1"), ("GYRE_INT8_GEMM", ours)]).0.gpu.int8_gemm;
        assert_eq!(
            ["", "auto", "blas"].map(preference),
            [Int8Preference::Dp4a, Int8Preference::Dp4a, Int8Preference::Blas]
        );
    }
}
