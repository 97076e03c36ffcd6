//! The report on a GGUF model: what it holds, and whether it runs whole on this machine.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use gyre::{Device, DeviceKind, Settings};
use gyre_checkpoint::gguf::Gguf;
use gyre_gpu::AmdKernels;
use indicatif::HumanBytes;

use super::{MAX_FAULTS, WIDEST_NAME, grouped, needs};
use crate::devices::{self, print_detail};

/// The context at which a model is said to fit, unless it was trained for less.
const SHORT_CONTEXT: u64 = 4096;

pub fn run(file: &Path, is_verbose: bool, settings: &Settings) -> Result<()> {
    let model = Gguf::open(file)?;
    describe(file, &model, is_verbose);
    if !model.tensors.iter().any(needs::is_matrix) {
        println!("It has no matrices of weights, so there is no model to run.");
        return Ok(());
    }
    // It only asks the planners, and a failed first-use check would not change their answers.
    let mut settings = settings.clone();
    settings.amd_kernels = AmdKernels::Unchecked;
    let devices = devices::best(&settings)?;
    let names = devices.iter().map(|device| &*device.info().name).collect::<Vec<_>>().join(", ");
    println!("On {}:", devices::named(&devices));
    let takes_all = print_matmuls(&model, &devices) & print_attention(&model, &devices);
    match (takes_all, print_memory(&model, &devices)?) {
        (false, _) => println!("It does NOT run whole on {names}: some of its work is left to the host."),
        (true, Err(lacking)) => {
            println!("It does NOT fit on {names} now: it needs {lacking} more than is free.")
        }
        (true, Ok(counted)) => {
            println!("It should run whole on {names}: gyre takes every weight, and {counted}.")
        }
    }
    println!(
        "This rests on the file's header, on gyre's support checks, and on the memory that is free now."
    );
    println!("It leaves out the host's working buffers, the model's other ops, and whether the host knows");
    println!(
        "the architecture. `gyre compare` runs the model, and lists each node that is left to llama.cpp."
    );
    Ok(())
}

fn describe(file: &Path, model: &Gguf, is_verbose: bool) {
    let Gguf { files, metadata, tensors } = model;
    let shards = if files.len() > 1 { format!(" in {} files", files.len()) } else { String::new() };
    println!(
        "{}: {} tensors, {}{shards}",
        file.display(),
        tensors.len(),
        HumanBytes(needs::total_bytes(tensors))
    );
    for (dtype, tensors) in grouped(tensors.iter(), |tensor| tensor.type_name.clone()) {
        println!("  {:>6} of {dtype}, {}", tensors.len(), HumanBytes(needs::total_bytes(tensors.clone())));
    }
    for (label, text) in [("name", &metadata.name), ("architecture", &metadata.architecture)] {
        if !text.is_empty() {
            print_detail((label, text.chars().take(WIDEST_NAME).collect()));
        }
    }
    if is_verbose {
        let width = tensors.iter().map(|tensor| tensor.name.len()).max().unwrap_or(0).min(WIDEST_NAME);
        println!("Tensors:");
        for tensor in tensors {
            println!("  {:<width$}  {} {:?}", tensor.name, tensor.type_name, tensor.shape);
        }
    }
}

/// Returns whether every device takes every weight, since the host may put a layer on any of them.
fn print_matmuls(model: &Gguf, devices: &[Arc<dyn Device>]) -> bool {
    let refusals = model.tensors.iter().filter_map(|tensor| {
        let refusal = devices.iter().find_map(|device| needs::check(model, tensor, &**device).err())?;
        Some((tensor, refusal.to_string()))
    });
    let refusals = grouped(refusals, |(_, reason)| reason.clone());
    for (reason, tensors) in refusals.iter().take(MAX_FAULTS) {
        let more = if tensors.len() > 1 { format!(" and {} more", tensors.len() - 1) } else { String::new() };
        print_detail(("left to the host", format!("{}{more}: {reason}", tensors[0].0.name)));
    }
    if refusals.is_empty() {
        let count = model.tensors.iter().filter(|tensor| needs::is_matrix(tensor)).count();
        print_detail(("matmuls", format!("all {count} matrices are supported, in decode and in prefill")));
    }
    refusals.is_empty()
}

/// Returns false if some device is known to refuse the model's attention.
fn print_attention(model: &Gguf, devices: &[Arc<dyn Device>]) -> bool {
    let answers: Option<Result<()>> =
        devices.iter().map(|device| needs::check_attention(model, &**device)).collect();
    print_detail(match &answers {
        None => ("attention", "not checked, as the header does not describe it fully".into()),
        Some(Ok(())) => ("attention", "its head sizes are supported".into()),
        Some(Err(reason)) => ("left to the host", format!("flash attention: {reason}")),
    });
    !matches!(answers, Some(Err(_)))
}

/// Returns what was found to fit, in words, or else the memory that is lacking.
fn print_memory(model: &Gguf, devices: &[Arc<dyn Device>]) -> Result<Result<String, HumanBytes>> {
    let has_cpu = devices.iter().any(|device| device.info().kind == DeviceKind::Cpu);
    let on_host = if has_cpu { 0 } else { needs::lookup_bytes(model) };
    let weights = needs::total_bytes(&model.tensors) - on_host;
    let beside = (on_host > 0).then(|| format!(", and {} of embeddings in host memory", HumanBytes(on_host)));
    print_detail(("weights", format!("{}{}", HumanBytes(weights), beside.unwrap_or_default())));

    let trained = model.metadata.context();
    let short = if trained == 0 { SHORT_CONTEXT } else { trained.min(SHORT_CONTEXT) };
    let per_token = needs::cache_bytes_per_token(model);
    let cache = |tokens: u64| per_token.unwrap_or(0).saturating_mul(tokens);
    if per_token.is_some() {
        print_detail(("KV cache", format!("up to {} for {short} tokens, in F16", HumanBytes(cache(short)))));
        if trained > short {
            print_detail(("", format!("up to {} for its full {trained} tokens", HumanBytes(cache(trained)))));
        }
    } else {
        print_detail((
            "KV cache",
            "not known, as the header does not show plain attention in every layer".into(),
        ));
    }

    let free = devices.iter().map(|device| Ok(device.memory()?.free as u64)).sum::<Result<u64>>()?;
    print_detail(("free memory", HumanBytes(free).to_string()));
    let needed = weights.saturating_add(cache(short));
    Ok(match per_token {
        _ if needed > free => Err(HumanBytes(needed - free)),
        Some(_) => Ok(format!("they fit with a context of {short} tokens")),
        None => Ok("they fit, not counting the cache".into()),
    })
}
