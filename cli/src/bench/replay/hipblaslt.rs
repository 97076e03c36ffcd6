//! The matmuls in a log of `hipblaslt-bench` commands, which `HIPBLASLT_LOG_MASK=32` makes any program write.

use std::collections::HashMap;

use super::*;

pub const COMMAND: &str = "hipblaslt-bench";

/// One entry for each matmul, the most frequent first.
pub fn entries(log: &str) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut numbers = HashMap::new();
    for (before, arguments) in log.lines().filter_map(|line| line.split_once(COMMAND)) {
        let signature = signature(arguments).map_err(|error| format!("{error:#}"));
        let name = signature.as_ref().map_or_else(|_| arguments.trim().to_owned(), Signature::to_string);
        let number = *numbers.entry(name.clone()).or_insert_with(|| {
            entries.push(Entry { name, calls: 0, microseconds: None, signature });
            entries.len() - 1
        });
        // `sort | uniq -c` puts a count before the line.
        let calls = &mut entries[number].calls;
        *calls = calls.saturating_add(before.trim().parse().unwrap_or(1));
    }
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.calls));
    entries
}

/// Our matmul of the same sizes, with A as its weights and F32 activations and results.
fn signature(arguments: &str) -> Result<Signature> {
    let words: Vec<_> = arguments.split([' ', '\t', '=']).filter(|word| !word.is_empty()).collect();
    let option = |names: &[&str]| words.windows(2).rfind(|pair| names.contains(&pair[0])).map(|pair| pair[1]);
    let size = |names: &[&str], default: usize| match option(names) {
        Some(text) => {
            text.parse().ok().filter(|&size| size > 0).with_context(|| format!("{} is `{text}`", names[0]))
        }
        None => Ok(default),
    };
    let [n, m, k] = [["-m", "--sizem"], ["-n", "--sizen"], ["-k", "--sizek"]].map(|it| size(&it, 128));
    let (n, m, k, batches) = (n?, m?, k?, size(&["--batch_count"], 1)?);
    let dtype = match option(&["--a_type"]).or(option(&["-r", "--precision"])).unwrap_or("f16_r") {
        "f32_r" | "s" => DType::F32,
        "f16_r" | "h" => DType::F16,
        "bf16_r" => DType::BF16,
        "i8_r" => DType::I8,
        other => bail!("gyre has no matmul of {other}"),
    };
    let mut inputs = vec![
        TensorDesc::contiguous(dtype, &[k, n, batches])?,
        TensorDesc::contiguous(DType::F32, &[k, m, batches])?,
    ];
    let op = if dtype == DType::I8 {
        inputs.push(TensorDesc::contiguous(DType::F32, &[n])?);
        Op::MatMulInt8 { group: Group::largest_dividing(k) }
    } else {
        Op::MatMul
    };
    Ok(Signature::with_outputs(op, inputs, &[])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_counted_and_each_fault_spoils_only_its_own() {
        let log = "a line of the program's own\n\
            hipblaslt-bench --api_method c -m 48 -n 5 -k 64 --transA T --a_type i8_r --algo_method index\n\
            hipblaslt-bench --sizem=16 -n 2 --batch_count 3 -r bf16_r\n\
            \x20     7 hipblaslt-bench -m 48 -n 5 -k 64 --a_type i8_r --solution_index 9\n\
            hipblaslt-bench -m 48 --a_type f8_r\n\
            hipblaslt-bench -m -1";
        let found = entries(log).into_iter().map(|it| (it.calls, it.signature.err().unwrap_or(it.name)));
        let expected = [
            (8, "matmul_int8(i8[64, 48], f32[64, 5], f32[48]) -> f32[48, 5]"),
            (1, "matmul(bf16[128, 16, 3], f32[128, 2, 3]) -> f32[16, 2, 3]"),
            (1, "gyre has no matmul of f8_r"),
            (1, "-m is `-1`"),
        ];
        assert_eq!(found.collect::<Vec<_>>(), expected.map(|(calls, text)| (calls, text.to_owned())));
    }
}
