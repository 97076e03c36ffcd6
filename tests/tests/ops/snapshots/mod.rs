//! What each target launches for real models: the fusions, kernels, grids, arguments and scratch, which
//! `cargo xtask kernel-diff` cannot see. They are kept in `tests/snapshots/`, with the generated kernels' source.

mod models;
mod recorder;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use gyre::{Int8Preference, Program};
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::arch::Target;

use self::recorder::Recorder;
use crate::catalog::{CARDS, profile};

const LEGEND: &str = "Each line is a step: its op, then kernel<grid/cluster,threads,shared bytes>#hash of the arguments for each launch.\n";

/// The text of each file, by its name.
fn snapshots() -> BTreeMap<String, String> {
    let cards = CARDS.map(|(name, sm_count)| (name, name.parse::<Target>().unwrap(), sm_count));
    let gtx = ("sm_75-gtx1660", cards[1].1.clone().named("GTX 1660"), 22);
    let (models, mut files) = (models::all(), BTreeMap::new());
    for (name, target, sm_count) in cards.into_iter().chain([gtx]) {
        let bytes_per_microsecond = 25_000 * sm_count;
        let profile =
            DeviceProps { bytes_per_microsecond, ..profile(&target, sm_count, Int8Preference::Auto) };
        let (mut text, mut generated) = (LEGEND.to_owned(), Vec::new());
        for (title, sample) in &models {
            let device = Arc::new(Recorder::new(profile.clone()));
            device.record.lock().unwrap().generated = generated;
            let mut program = Program::compile(&sample.graph, &[device.clone() as _]).unwrap();
            // No page of these zeros is ever touched.
            sample.inputs().for_each(|it| program.write(it, &vec![0_u8; sample.desc(it).span()]).unwrap());
            program.run().unwrap();
            let record = std::mem::take(&mut *device.record.lock().unwrap());
            text += &format!("\n# {title}\n{}", record.text);
            generated = record.generated;
        }
        files.insert(format!("{name}.txt"), text);
        if name == "sm_90a" {
            files.extend(
                (0..).zip(generated).map(|(number, text)| (format!("generated-{number:02}.cu"), text)),
            );
        }
    }
    files
}

#[test]
fn every_target_plans_real_models_as_its_snapshot_says() {
    let (folder, files) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots"), snapshots());
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }
    let advice = "if that is meant, run `GYRE_TEST_REWRITE=1 cargo test -p gyre-tests --test ops snapshots`";
    for (name, text) in &files {
        let kept = fs::read_to_string(folder.join(name)).unwrap_or_default();
        let difference = kept.lines().zip(text.lines()).find(|(kept, now)| kept != now);
        assert!(kept == *text, "{name} has changed; {advice}\n{difference:#?}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), files.len(), "a snapshot is left over; {advice}");
}
