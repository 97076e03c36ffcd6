//! Which files make up the checkpoint that a path names.
//!
//! An index decides. Without one, only a complete sequence of names such as `model-00002-of-00003` is joined, and a file
//! that may be part of a model is refused: converting it would lose the rest without a word.

mod siblings;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use self::siblings::PIECES;
use crate::file::{self, MAX_HEADER_BYTES};
use crate::{Error, json, os};

pub const EXTENSION: &str = ".safetensors";
const INDEX_EXTENSION: &str = ".json";

pub struct Shards {
    pub files: Vec<PathBuf>,
    /// Those that list exactly these files.
    pub indexes: Vec<Index>,
}

#[derive(Deserialize)]
pub struct Index {
    #[serde(skip)]
    pub path: PathBuf,
    /// Each tensor's file.
    pub weight_map: BTreeMap<String, PathBuf>,
}

impl Shards {
    pub fn find(path: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            Self::find(&only_checkpoint_in(path)?)
        } else if name_of(path).ends_with(INDEX_EXTENSION) {
            let index = Index::read(path)?;
            Ok(Self { files: index.files(), indexes: vec![index] })
        } else {
            file::open_regular(path)?;
            Self::around(path)
        }
    }

    /// The checkpoint that `file` is all or part of.
    fn around(file: &Path) -> Result<Self, Error> {
        let (name, neighbours) = (name_of(file), names_in(os::folder_of(file))?);
        let indexes = indexes_of(file, &neighbours)?;
        if let Some(first) = indexes.first() {
            let files = first.files();
            return match indexes.iter().find(|index| index.files() != files) {
                None => Ok(Self { files, indexes }),
                Some(other) => {
                    let [first, other] = [first, other].map(|index| name_of(&index.path));
                    Err(Error::file(file, format!("{first} and {other} both list it; name one of them")))
                }
            };
        }
        if let Some(shard) = Numbered::parse(&name) {
            let names = shard.whole_sequence(&neighbours).map_err(|problem| Error::file(file, problem))?;
            return Ok(Self { files: names.map(|name| file.with_file_name(name)).collect(), indexes });
        }
        // A link may lead to a shard. One step at a time, as a model cache's links lead on to nameless blobs.
        let shards = match fs::read_link(file).map(|target| file.with_file_name(target)) {
            Ok(target) if target.is_file() => Self::around(&target)?,
            _ => Self { files: vec![file.to_owned()], indexes },
        };
        if shards.files.len() == 1 && shards.indexes.is_empty() {
            let is_indexed = |other: &Path| indexes_of(other, &neighbours).is_ok_and(|it| !it.is_empty());
            siblings::check_is_alone(file, &neighbours, is_indexed)?;
        }
        Ok(shards)
    }
}

impl Index {
    fn text(path: &Path) -> Result<Vec<u8>, Error> {
        let (mut file, size) = file::open_regular(path)?;
        if size > MAX_HEADER_BYTES {
            return Err(Error::file(
                path,
                format!("the index is past the limit of {MAX_HEADER_BYTES} bytes"),
            ));
        }
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(Error::io(path))?;
        Ok(text)
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let index: Self =
            json::parse(&Self::text(path)?).map_err(|why| Error::file(path, format!("the index {why}")))?;
        let is_inside = |shard: &Path| {
            shard.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
        };
        match index.weight_map.values().find(|shard| !is_inside(shard)) {
            Some(shard) => {
                Err(Error::file(path, format!("the shard {} is outside its folder", shard.display())))
            }
            None if index.weight_map.is_empty() => Err(Error::file(path, "the index names no tensor")),
            None => Ok(Self { path: path.to_owned(), ..index }),
        }
    }

    /// Sorted, and each once.
    fn files(&self) -> Vec<PathBuf> {
        let shards = self.weight_map.values().map(|shard| shard.strip_prefix(".").unwrap_or(shard));
        BTreeSet::from_iter(shards).into_iter().map(|shard| self.path.with_file_name(shard)).collect()
    }
}

/// Such as `model.safetensors.index.json` and `model.safetensors.index.fp16.json`.
fn is_usual_index(name: &str) -> bool {
    name.contains(".safetensors.index") && name.ends_with(INDEX_EXTENSION)
}

/// The indexes that list `file`: those beside it, or else those of the nearest folder above that has any.
fn indexes_of(file: &Path, neighbours: &[String]) -> Result<Vec<Index>, Error> {
    let name = Path::new(file.file_name().unwrap_or_default());
    let mut indexes = indexes_in(file.parent().unwrap_or(file), neighbours, name)?;
    let whole = fs::canonicalize(os::folder_of(file)).map_err(Error::io(file))?.join(name);
    let mut above = whole.ancestors().skip(2);
    while let Some(folder) = above.next().filter(|_| indexes.is_empty()) {
        if let (Ok(names), Ok(shard)) = (names_in(folder), whole.strip_prefix(folder)) {
            indexes = indexes_in(folder, &names, shard)?;
        }
    }
    Ok(indexes)
}

/// Whether a damaged `index` may have listed `shard`, a path from its folder: it still names it, or it lies beside
/// it and is named after it or after no model in particular.
fn may_list(index: &Path, shard: &Path) -> bool {
    let (name, shard) = (name_of(index), shard.to_string_lossy());
    let model = name.split(EXTENSION).next().unwrap_or_default();
    let text = Index::text(index).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    ["", "./"].iter().any(|start| text.contains(&format!("\"{start}{shard}\"")))
        || !shard.contains('/') && (shard.starts_with(model) || model.ends_with("model"))
}

/// The indexes among the `names` in `folder` that list `shard`, a path from there.
fn indexes_in(folder: &Path, names: &[String], shard: &Path) -> Result<Vec<Index>, Error> {
    let (mut indexes, listed) = (Vec::new(), folder.join(shard));
    for name in names.iter().filter(|name| name.contains("index") && name.ends_with(INDEX_EXTENSION)) {
        let path = folder.join(name);
        match Index::read(&path) {
            Ok(index) if index.files().contains(&listed) => indexes.push(index),
            Err(error) if is_usual_index(name) && may_list(&path, shard) => {
                return Err(Error::file(
                    &listed,
                    format!("it may be a shard, and its index is bad: {error}"),
                ));
            }
            // It is another model's, or no index of shards, as diffusers' `model_index.json` is not.
            _ => {}
        }
    }
    Ok(indexes)
}

/// The parts of a name such as `model-00002-of-00003-bf16.safetensors`.
struct Numbered<'a> {
    start: &'a str,
    digits: usize,
    number: u32,
    count: u32,
    /// All after the number.
    end: &'a str,
}

impl<'a> Numbered<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let lower = name.to_ascii_lowercase();
        lower.rmatch_indices("of").find_map(|(at, of)| {
            let before = name[..at].trim_end_matches(['-', '_']);
            let start = before.trim_end_matches(is_digit);
            let after = name[at + of.len()..].trim_start_matches(['-', '_']);
            let rest = after.trim_start_matches(is_digit);
            let count = &after[..after.len() - rest.len()];
            let (number, end) = (&before[start.len()..], &name[before.len()..]);
            // An identifier such as `xk5OF6q` spells a count by chance, with nothing to set it off on any side.
            let word = lower[..start.len()].rsplit(|it: char| !it.is_ascii_alphanumeric()).next()?;
            let is_set_off = before.len() < at
                || rest.starts_with(['.', '-', '_'])
                || ["", "model"].contains(&word)
                || PIECES.contains(&word);
            is_set_off.then_some(Self {
                start,
                digits: number.len(),
                number: number.parse().ok()?,
                count: count.parse().ok()?,
                end,
            })
        })
    }

    /// The names of all the shards, if the folder leaves no doubt. Most writers number them from 1 to the count, and
    /// gpt-oss's from 0 to the count.
    fn whole_sequence(
        &self,
        neighbours: &'a [String],
    ) -> Result<impl Iterator<Item = &'a str> + use<'a>, String> {
        let &Self { start, digits, count, end, .. } = self;
        let mut run = BTreeMap::new();
        for name in neighbours {
            let Some(shard) = Self::parse(name).filter(|it| (it.start, it.end) == (start, end)) else {
                continue;
            };
            if shard.number > count || run.insert(shard.number, name.as_str()).is_some() {
                return Err(format!("{name} does not fit a run of {count} shards, and no index lists them"));
            }
        }
        match (1..=count).find(|number| !run.contains_key(number)) {
            Some(number) => Err(format!(
                "the shard {start}{number:0digits$}{end} is missing, and no index says that the others are all"
            )),
            None => Ok(run.into_values()),
        }
    }
}

fn is_digit(letter: char) -> bool {
    letter.is_ascii_digit()
}

/// The folder's one index; or else its one file or sequence of numbered shards.
fn only_checkpoint_in(folder: &Path) -> Result<PathBuf, Error> {
    let mut names = names_in(folder)?;
    names.retain(|name| !name.starts_with('.'));
    let mut found: Vec<_> = names.iter().map(String::as_str).filter(|name| is_usual_index(name)).collect();
    if found.is_empty() {
        let mut runs = BTreeSet::new();
        let is_first = |name: &&'_ String| {
            Numbered::parse(name).is_none_or(|it| runs.insert([it.start, it.end].map(String::from)))
        };
        found.extend(
            names.iter().filter(|name| name.ends_with(EXTENSION)).filter(is_first).map(String::as_str),
        );
    }
    match found[..] {
        [only] if !folder.join(only).is_dir() => Ok(folder.join(only)),
        [] | [_] => Err(Error::file(folder, "the folder holds no safetensors file")),
        _ => Err(Error::file(folder, format!("name one of the folder's checkpoints: {}", found.join(", ")))),
    }
}

/// Sorted, and without the `._` files in which macOS keeps attributes.
fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|it| Ok(name_of(&it?.path()))).collect());
    let mut names: Vec<_> = names.map_err(Error::io(folder))?;
    names.retain(|name| !name.starts_with("._"));
    names.sort();
    Ok(names)
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
