//! Whether a file that no index lists may be one part of a model, going by the files beside it. Whole and unrelated
//! checkpoints also lie side by side, so doubt needs a sign in the files' names or in their weights' names.

use std::collections::BTreeSet;
use std::path::Path;

use super::{EXTENSION, name_of};
use crate::descriptor::bare;
use crate::{Error, file};

/// What writers call the pieces of a model.
pub const PIECES: [&str; 4] = ["part", "shard", "split", "chunk"];
/// What they call a file of one block. The rest of such a model has any name, such as `outside`.
const BLOCKS: [&str; 4] = ["layer", "layers", "block", "blocks"];

/// Refuses `file` if it and one of its `neighbours` may be shards of one model.
pub fn check_is_alone(
    file: &Path,
    neighbours: &[String],
    is_indexed: impl Fn(&Path) -> bool,
) -> Result<(), Error> {
    let (name, own) = (name_of(file), weights_in(file)?);
    let own_kinds: BTreeSet<_> = own.iter().map(|name| in_any_block(name)).collect();
    let may_be_shard = |other: &&String| {
        let is_alike = other.contains('.') && pattern(other) == pattern(&name);
        if **other == name || !is_alike && !other.ends_with(EXTENSION) {
            return false;
        }
        let path = file.with_file_name(other);
        match weights_in(&path) {
            // It is another version of the model.
            Ok(theirs) if !theirs.is_disjoint(&own) => false,
            Ok(theirs) => {
                let has_other_blocks = theirs.iter().any(|name| own_kinds.contains(&in_any_block(name)));
                is_alike || (has_other_blocks || is_one_block(other)) && !is_indexed(&path)
            }
            // Only its name says what an unfinished download will be.
            Err(_) => is_alike && is_counted(other) || is_one_block(other) && !is_indexed(&path),
        }
    };
    neighbours.iter().find(may_be_shard).map_or(Ok(()), |other| {
        let fix =
            "put their .index.json beside them, or if this file is a whole model, move it to another folder";
        Err(Error::file(
            file,
            format!("it and {other} may be shards of one model, and no index lists them; {fix}"),
        ))
    })
}

/// The names of a file's weights, or of all its tensors if it has none, without their model's prefix.
fn weights_in(file: &Path) -> Result<BTreeSet<String>, Error> {
    let tensors = file::read_header(file)?.tensors;
    let (weights, others): (BTreeSet<_>, _) =
        tensors.iter().map(|it| bare(&it.name).to_owned()).partition(|name| name.ends_with(".weight"));
    Ok(if weights.is_empty() { others } else { weights })
}

/// The same for `blocks.0.qkv.weight` and `blocks.7.qkv.weight`.
fn in_any_block(weight: &str) -> Vec<&str> {
    weight.split('.').map(|part| if part.parse::<u32>().is_ok() { "#" } else { part }).collect()
}

/// The same for names that differ only in their numbers, or in a label as `part-a` and `part-b` do.
fn pattern(name: &str) -> String {
    let (mut letters, mut previous) = (Vec::new(), "");
    for word in name.to_lowercase().split(['-', '_', '.']) {
        if PIECES.contains(&previous) || is_labelled_piece(word) {
            letters.push('#');
        } else {
            letters.extend(word.chars().map(|it| if it.is_ascii_digit() { '#' } else { it }));
        }
        letters.push('-');
        previous = PIECES.into_iter().find(|&piece| piece == word).unwrap_or_default();
    }
    letters.dedup_by(|a, b| [*a, *b] == ['#'; 2]);
    String::from_iter(letters)
}

/// Such as `part12` and `partb`.
fn is_labelled_piece(word: &str) -> bool {
    let mut labels = PIECES.iter().filter_map(|piece| word.strip_prefix(piece));
    labels.any(|label| label.len() == 1 || label.parse::<u32>().is_ok())
}

/// Whether a name counts files, as `part0` and `model-1` do, and `flux2-dev` and `edit_2509` do not.
fn is_counted(name: &str) -> bool {
    let is_count = |word: &str| word.parse::<u32>().is_ok_and(|count| count < 100 || word.starts_with('0'));
    let name = name.to_lowercase();
    let mut words = name.trim_end_matches(EXTENSION).split(['-', '_']);
    words.any(|word| is_count(word) || PIECES.contains(&word) || is_labelled_piece(word))
}

/// Such as `layers-0.safetensors`.
fn is_one_block(name: &str) -> bool {
    let stem = name.trim_end_matches(EXTENSION);
    let start = stem.trim_end_matches(|it: char| it.is_ascii_digit());
    start != stem && BLOCKS.contains(&start.trim_end_matches(['-', '_', '.']))
}
