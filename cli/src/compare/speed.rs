//! Tokens per second, from llama-bench.

use std::ffi::OsString;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::model::Model;
use super::process::Findings;
use super::sides::Side;
use crate::host::Host;

const PROMPT: u64 = 512;
const GENERATED: u64 = 128;
/// Both sides must first fill the cache to this depth, which takes a CPU far longer.
const GPU_DEPTH: u64 = 8192;
const CPU_DEPTH: u64 = 1024;

/// llama-bench's options that would change what is compared or how it is printed, each with what to do instead.
const RESERVED: [(&str, &str); 3] = [
    (
        "-m --model -hf -hfr --hf-repo -hff --hf-file -hft --hf-token",
        "give the model's file as the first argument",
    ),
    ("-dev --device -rpc --rpc", "choose the devices with --peer-device and GYRE_DEVICES"),
    ("-o --output -oe --output-err -h --help --list-devices --version", "run llama-bench itself for that"),
];
/// The fields of a result that are no setting, or that a test's name already gives.
const NOT_SETTINGS: &str =
    "n_prompt n_gen n_depth test_time avg_ns stddev_ns avg_ts stddev_ts samples_ns samples_ts";

pub fn check(options: &[OsString]) -> Result<()> {
    for (spellings, advice) in RESERVED {
        if let Some(option) = given(options, spellings) {
            bail!("llama-bench's {option} cannot be used here; {advice}");
        }
    }
    Ok(())
}

/// Which of an option's `spellings` is among `options`. llama-bench also takes `_` for `-`.
fn given<'a>(options: &[OsString], spellings: &'a str) -> Option<&'a str> {
    let is_given = |name: &&str| options.iter().any(|word| word.to_string_lossy().replace('_', "-") == *name);
    spellings.split(' ').find(is_given)
}

/// The user's `options`, after defaults that fit in the model's `context`. llama-bench would add a repeated
/// option's values to the earlier ones, so an option that the user gives gets no default.
pub fn with_defaults(options: &[OsString], context: u64, has_cpu: bool) -> Vec<OsString> {
    let context = if context == 0 { u64::MAX } else { context };
    let prompt = PROMPT.min(context.div_ceil(2));
    let depth = (if has_cpu { CPU_DEPTH } else { GPU_DEPTH }).min(context - prompt);
    let defaults = [
        ("-p --n-prompt", prompt.to_string()),
        ("-n --n-gen", GENERATED.min(prompt).to_string()),
        ("-d --n-depth", format!("0,{depth}")),
        // Older builds leave it off in llama-bench, though their other tools use it.
        ("-fa --flash-attn", "1".into()),
    ];
    let missing = defaults.into_iter().filter(|(spellings, _)| given(options, spellings).is_none());
    let words = missing.flat_map(|(spellings, value)| [spellings.split(' ').take(1).collect(), value]);
    words.map(OsString::from).chain(options.iter().cloned()).collect()
}

/// One of llama-bench's results.
pub struct Test {
    fields: Map<String, Value>,
    /// The median in tokens per second. Not the mean, as the first repetitions include compiling and graph capture.
    pub rate: f64,
}

impl Test {
    fn parse(line: &str) -> Option<Self> {
        let fields: Map<_, _> = serde_json::from_str(&line[line.find('{')?..]).ok()?;
        let mut rates: Vec<f64> = serde_json::from_value(fields.get("samples_ts")?.clone()).ok()?;
        rates.sort_by(f64::total_cmp);
        let rate = rates.get(rates.len() / 2)?.midpoint(rates[(rates.len() - 1) / 2]);
        Some(Self { fields, rate })
    }

    /// A field as text, which is empty if this build of llama-bench lacks it.
    pub fn field(&self, name: &str) -> String {
        match self.fields.get(name) {
            Some(Value::String(text)) => text.clone(),
            Some(Value::Bool(is_on)) => u8::from(*is_on).to_string(),
            other => other.map(Value::to_string).unwrap_or_default(),
        }
    }

    /// What it times, with the settings that differ among `all` the tests.
    pub fn name(&self, all: &[Test]) -> String {
        let [prompt, generated, depth] = ["n_prompt", "n_gen", "n_depth"].map(|name| self.field(name));
        let mut parts = vec![match (&*prompt, &*generated) {
            (_, "0") => format!("Prefill {prompt}"),
            ("0", _) => format!("Decode {generated}"),
            _ => format!("Prefill {prompt} and decode {generated}"),
        }];
        parts.extend((depth != "0").then(|| format!("{depth} cached")));
        let settings = self.fields.keys().filter(|name| NOT_SETTINGS.split(' ').all(|other| other != *name));
        let varied = settings.filter(|name| all.iter().any(|test| test.field(name) != self.field(name)));
        parts.extend(varied.map(|name| format!("{name} {}", self.field(name))));
        parts.join(", ")
    }
}

/// The tests that `side` finishes, in an order that is the same for any side.
pub fn measure(
    bench: &Host,
    side: &Side,
    model: &Model,
    options: &[OsString],
    findings: &mut Findings,
) -> Result<Vec<Test>> {
    let mut command = side.command(bench);
    command.arg("-m").arg(&model.path).args(["-o", "jsonl", "--progress"]).args(options).stdin(Stdio::null());
    let mut tests = Vec::new();
    let step = findings.run(format!("timing {}", side.name()), bench, command, |line| {
        let test = Test::parse(line)?;
        let result = format!("{}: {:.1} tokens/s", test.name(&[]), test.rate);
        tests.push(test);
        Some(result)
    })?;
    findings.conclude(step, || tests.first().context("the host printed no result"));
    Ok(tests)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_fit_the_context_and_yield_to_the_user() {
        for (options, context, has_cpu, expected) in [
            ("-t 1", 131_072, false, "-p 512 -n 128 -d 0,8192 -fa 1 -t 1"),
            ("-t 1", 0, true, "-p 512 -n 128 -d 0,1024 -fa 1 -t 1"),
            ("-t 1", 2048, false, "-p 512 -n 128 -d 0,1536 -fa 1 -t 1"),
            ("-t 1", 128, true, "-p 64 -n 64 -d 0,64 -fa 1 -t 1"),
            ("--n_prompt 8 -d 0 -fa 0", 4096, true, "-n 128 --n_prompt 8 -d 0 -fa 0"),
        ] {
            let options: Vec<_> = options.split(' ').map(OsString::from).collect();
            assert_eq!(with_defaults(&options, context, has_cpu).join(" ".as_ref()), expected);
        }
    }
}
