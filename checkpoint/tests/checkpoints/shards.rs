//! Which files are taken for one checkpoint, and that none of them is overwritten.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use gyre_checkpoint::{Checkpoint, Options, Plan};
use safetensors::Dtype;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::support::{Contents, Converted, assert_refused, convert};
use crate::variants::PORTABLE;

const INDEX: &str = "model.safetensors.index.json";

/// A folder in which the file of each stem holds one layer of its own.
struct Folder(TempDir, Vec<String>);

impl Folder {
    fn new(stems: &str) -> Self {
        let names = stems.split(' ').map(|stem| format!("{stem}.safetensors")).collect();
        let folder = Self(tempfile::tempdir().unwrap(), names);
        for (at, name) in folder.1.iter().enumerate() {
            fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
            fs::write(folder.path(name), Contents::default().float(&format!("l{at}"), [2, 64]).bytes())
                .unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// With these layers in its files instead, and a marker in each. For `-`, the file is empty.
    fn holding(self, layers: &str) -> Self {
        for (name, layer) in self.1.iter().zip(layers.split(' ')) {
            let file =
                Contents::default().float(layer, [2, 64]).with::<u8>("scaled_fp8", Dtype::F8_E4M3, &[0], &[]);
            fs::write(self.path(name), if layer == "-" { Vec::new() } else { file.bytes() }).unwrap();
        }
        self
    }

    /// With an index of the first `count` files.
    fn indexed(self, index: &str, count: usize) -> Self {
        let map: Map<_, _> = (0..count).map(|at| (format!("l{at}.weight"), json!(self.1[at]))).collect();
        fs::write(self.path(index), json!({ "weight_map": map }).to_string()).unwrap();
        self
    }

    fn convert(&self, name: &str) -> Result<Converted, String> {
        convert(&self.path(name), &Options::default())
    }

    /// How many layers come of naming each file.
    fn layers(&self) -> Vec<usize> {
        self.1.iter().map(|name| self.convert(name).unwrap().errors.len()).collect()
    }
}

#[test]
fn shards_are_joined_from_their_folder_their_index_or_any_one() {
    let whole = Contents::default().float("a", [2, 64]).int8("b").described("b", PORTABLE);
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let run = |name: &str| convert(&path(name), &Options::default());
    let [first, second] = [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors"));
    let write_index =
        |map| fs::write(path(INDEX), format!("\u{feff}{:#}", json!({ "weight_map": map }))).unwrap();

    fs::write(path(&first), whole.clone().without("b.weight").bytes()).unwrap();
    assert_refused(run(&first), &second);
    fs::write(path(&second), Contents::default().int8("b").without("b.weight_scale").bytes()).unwrap();
    for name in ["", &second] {
        assert_eq!(run(name).unwrap().contents, whole.converted());
    }
    fs::write(path("other.safetensors"), "").unwrap();
    assert_refused(run(""), "name one of the folder's checkpoints");
    write_index(json!({"a.weight": first, "b.weight": second}));
    for name in ["", INDEX] {
        assert_eq!(run(name).unwrap().contents, whole.converted());
    }
    write_index(json!({"a.weight": first, "c.weight": second}));
    assert_refused(run(INDEX), "c.weight is not in");
    write_index(json!({"a.weight": format!("../{first}")}));
    assert_refused(run(INDEX), "outside its folder");
}

#[test]
fn the_index_beside_a_shard_decides_whatever_the_shards_are_called() {
    for stems in ["m-00000-of-00002 m-00001-of-00002 m-00002-of-00002", "layers-0 layers-1 outside", "a b c"]
    {
        for index in [INDEX, "model.safetensors.index.fp16.json", "index.json"] {
            assert_eq!(Folder::new(stems).indexed(index, 3).layers(), [3; 3], "{stems}");
        }
    }
    let folder = Folder::new("a b consolidated").indexed(INDEX, 2);
    fs::write(folder.path("model_index.json"), "{}").unwrap();
    assert_eq!(folder.layers(), [2, 2, 1]);
    let elsewhere = Folder::new("other");
    symlink(folder.path("a.safetensors"), elsewhere.path("link")).unwrap();
    assert_eq!(elsewhere.convert("link").unwrap().errors.len(), 2);

    let folder = folder.indexed("all.safetensors.index.json", 3);
    assert_refused(folder.convert("a.safetensors"), "both list it; name one of them");
    fs::write(folder.path(INDEX), "{").unwrap();
    assert_refused(folder.convert("a.safetensors"), "its index is bad");
}

#[test]
fn without_an_index_a_whole_run_is_joined_and_doubt_is_refused() {
    for stems in [
        "m-00000-of-00002 m-00001-of-00002 m-00002-of-00002",
        "m-00001-of-00003-bf16 m-00002-of-00003-bf16 m-00003-of-00003-bf16",
        "proof_1_of_3 proof_2_of_3 proof_3_of_3",
        "llm1of3 llm2of3 llm3of3",
        "m.Part1of3 m.Part2of3 m.Part3of3",
    ] {
        let folder = Folder::new(stems);
        assert_eq!((folder.layers(), folder.convert("").unwrap().errors.len()), (vec![3; 3], 3), "{stems}");
    }
    for (stems, cause) in [
        ("m-00000-of-00002 m-00001-of-00002", "the shard m-00002-of-00002.safetensors is missing"),
        ("m-00002-of-00002-bf16", "the shard m-00001-of-00002-bf16.safetensors is missing"),
        ("m_1of2", "the shard m_2of2.safetensors is missing"),
        ("llm1of2", "the shard llm2of2.safetensors is missing"),
        ("part1of2bf16", "the shard part2of2bf16.safetensors is missing"),
        ("m-1-of-2 m-2-of-2 m-3-of-2", "m-3-of-2.safetensors does not fit a run of 2 shards"),
        ("layers-0 layers-10", "it and layers-10.safetensors may be shards of one model"),
    ] {
        let folder = Folder::new(stems);
        assert_refused(folder.convert(&folder.1[0]), cause);
    }
    let versions = Folder::new("epoch-1");
    fs::copy(versions.path("epoch-1.safetensors"), versions.path("epoch-2.safetensors")).unwrap();
    assert_eq!(versions.layers(), [1]);
}

#[test]
fn an_index_in_a_folder_above_decides_too() {
    let folder = Folder::new("sub/a sub/deep/b c sub/other").indexed(INDEX, 3);
    assert_eq!(folder.layers(), [3, 3, 3, 1]);
    fs::write(folder.path(INDEX), r#"{"weight_map": {"l0.weight": "sub/a.safetensors", "#).unwrap();
    assert_refused(folder.convert("sub/a.safetensors"), "its index is bad");
    assert_eq!(folder.convert("sub/other.safetensors").unwrap().errors.len(), 1);
}

#[test]
fn a_bad_index_counts_only_if_it_may_be_the_files() {
    for (index, text, counts) in [
        ("other", "version https://git-lfs", false),
        ("other", r#"{"weight_map": {"a": "llm.safetensors""#, false),
        ("other", r#"{"weight_map": {"a": "m.safetensors""#, true),
        ("m", "", true),
        ("model", "", true),
    ] {
        let folder = Folder::new("m");
        fs::write(folder.path(&format!("{index}.safetensors.index.json")), text).unwrap();
        assert_eq!(folder.convert("m.safetensors").is_err(), counts, "{index}: {text}");
    }
}

#[test]
fn a_file_that_may_be_part_of_its_neighbours_is_refused() {
    for (stems, layers) in [
        ("part0 part1", "a b"),
        ("model-part-a model-part-b", "a b"),
        ("m_shardA m_shardB", "a b"),
        ("outside layers-0 layers-1", "head blocks.0.q blocks.1.q"),
        ("first second", "blocks.0.q blocks.1.q"),
        ("layers-0 layers-1", "a -"),
        ("part0 part1", "a -"),
    ] {
        let folder = Folder::new(stems).holding(layers);
        assert_refused(folder.convert(&folder.1[0]), "may be shards of one model");
    }
}

#[test]
fn whole_checkpoints_may_lie_side_by_side() {
    for (stems, layers) in [
        (
            "flux1-dev ae t5xxl clip_l clip_g",
            "blocks.0.q decoder.up.0.q encoder.block.0.q text.0.q resblocks.0.q",
        ),
        ("stage_a stage_b", "a b"),
        ("wan2.1_14B wan2.2_5B", "blocks.0.q model.diffusion_model.blocks.0.q"),
        ("flux1-dev flux2-dev", "a -"),
        ("edit_2509 edit_2511", "a -"),
        ("vae m-1-of-2 m-2-of-2", "a blocks.0.q blocks.1.q"),
    ] {
        let folder = Folder::new(stems).holding(layers);
        assert_eq!(folder.convert(&folder.1[0]).unwrap().errors.len(), 1, "{stems}");
    }
    assert_eq!(Folder::new("layers-0 layers-1 vae").indexed(INDEX, 2).layers(), [2, 2, 1]);
}

#[test]
fn an_identifier_that_spells_a_count_names_no_shard() {
    for name in [".tmpwy5OF6", "xk5OF6q.safetensors"] {
        let folder = Folder::new("m");
        fs::rename(folder.path("m.safetensors"), folder.path(name)).unwrap();
        assert_eq!(folder.convert(name).unwrap().errors.len(), 1, "{name}");
    }
}

#[test]
fn no_input_is_replaced_under_any_name() {
    let folder = Folder::new("a b").indexed(INDEX, 2);
    symlink(INDEX, folder.path("soft")).unwrap();
    fs::hard_link(folder.path("b.safetensors"), folder.path("hard")).unwrap();
    for input in ["", INDEX, "a.safetensors"] {
        let checkpoint = Checkpoint::open(&folder.path(input)).unwrap();
        let plan = Plan::new(&checkpoint, &Options::default()).unwrap();
        for output in [INDEX, "a.safetensors", "b.safetensors", "soft", "hard"] {
            let error = plan.write(&folder.path(output), true, &mut Converted::default()).unwrap_err();
            assert!(error.to_string().contains("it is the input"), "{input} to {output}: {error}");
        }
    }
}
