use std::env;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use super::*;

const CODE: &[u8] = &[7; 1000];
const NOBODY: u32 = 65534;

fn key(number: u8) -> String {
    digest([[number]])
}

fn cache_in(folder: &Path) -> Cache {
    Cache::new(Some(folder.to_owned()))
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn make_old(path: &Path, hours: u64) {
    fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_hours(hours)).unwrap();
}

/// Runs the calling test again in a child process, where this does `work` on a cache in a folder and then exits.
fn in_child(work: impl FnOnce(&Path)) -> (tempfile::TempDir, ExitStatus) {
    const FOLDER: &str = "GYRE_TEST_CACHE_FOLDER";
    if let Some(folder) = env::var_os(FOLDER) {
        work(Path::new(&folder));
        std::process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    set_mode(folder.path(), 0o700);
    cache_in(folder.path()).write(&key(0), CODE);
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(FOLDER, folder.path())
        .output()
        .unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    (folder, output.status)
}

/// A write past half an entry fails, for root too, and raises SIGXFSZ.
fn limit_files(signal: libc::sighandler_t) {
    let limit = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the limits are valid, and the handler is one of the system's own.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_CORE, &limit(0)), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit(CODE.len() as u64 / 2)), 0);
        libc::signal(libc::SIGXFSZ, signal);
    }
}

/// The cache cannot be written, says so, and still serves what it has.
fn assert_only_reads(folder: &Path) {
    let cache = cache_in(folder);
    cache.write(&key(1), CODE);
    cache.trim();
    assert!(cache.warning.is_completed());
    assert_eq!([0, 1].map(|number| cache.read(&key(number))), [Some(CODE.to_vec()), None]);
    assert_eq!(os::children(folder, "").len(), 1);
}

#[test]
fn only_a_whole_entry_under_its_own_key_is_read() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("not/yet/there");
    let (cache, path) = (cache_in(&folder), entry(&folder, &key(0)));
    assert_eq!(cache.read(&key(0)), None);
    cache.write(&key(0), CODE);
    assert_eq!(cache.read(&key(0)).unwrap(), CODE);

    let whole = fs::read(&path).unwrap();
    fs::copy(&path, entry(&folder, &key(1))).unwrap();
    assert_eq!(cache.read(&key(1)), None);
    let changed = [b"C", &whole[1..]].concat();
    for damaged in [&whole[..0], &whole[..3], &whole[..whole.len() - 1], &changed] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(cache.read(&key(0)), None);
    }
    cache.write(&key(0), CODE);
    assert_eq!(cache.read(&key(0)).unwrap(), CODE);
}

#[test]
fn a_folder_that_cannot_be_made_is_an_empty_cache() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cache = cache_in(&file.path().join("folder"));
    cache.write(&key(0), CODE);
    assert_eq!(cache.read(&key(0)), None);
}

#[test]
fn a_kill_in_mid_write_spares_the_old_entry_and_its_remains_are_swept() {
    let (folder, status) = in_child(|folder| {
        limit_files(libc::SIG_DFL);
        cache_in(folder).write(&key(0), &[8; CODE.len()]);
    });
    assert_eq!(status.signal(), Some(libc::SIGXFSZ));
    let cache = cache_in(folder.path());
    cache.trim();
    let [(_, bytes, partial)] = &files(folder.path(), PARTIAL)[..] else {
        panic!("a recent write must stay")
    };
    assert_eq!(*bytes, CODE.len() as u64 / 2);
    make_old(partial, 2);
    cache.trim();
    assert!(!partial.exists());
    assert_eq!(cache.read(&key(0)).unwrap(), CODE);
}

#[test]
fn a_full_folder_is_still_read() {
    let (_folder, status) = in_child(|folder| {
        limit_files(libc::SIG_IGN);
        assert_only_reads(folder);
    });
    assert!(status.success());
}

#[test]
fn a_read_only_folder_is_still_read() {
    let (folder, status) = in_child(|folder| {
        set_mode(folder, 0o500);
        // Root writes anywhere, so it hands the cache to another user and becomes that user.
        if chown(entry(folder, &key(0)), Some(NOBODY), None).is_ok() {
            chown(folder, Some(NOBODY), None).unwrap();
            // SAFETY: it takes any number.
            assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
        }
        assert_only_reads(folder);
    });
    set_mode(folder.path(), 0o700);
    assert!(status.success());
}

#[test]
fn an_entry_that_others_can_write_is_not_read() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("cache");
    let cache = cache_in(&folder);
    cache.write(&key(0), CODE);
    set_mode(&entry(&folder, &key(0)), 0o666);
    assert_eq!(cache.read(&key(0)), None);
    cache.write(&key(0), CODE);
    assert_eq!(cache.read(&key(0)).unwrap(), CODE);
}

#[test]
fn the_entries_unused_longest_make_room_and_other_files_stay() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("cache");
    let cache = Cache { max_bytes: 3 * (CODE.len() + DIGEST_LENGTH) as u64, ..cache_in(&folder) };
    for number in 0..5 {
        cache.write(&key(number), CODE);
        make_old(&entry(&folder, &key(number)), (10 - number).into());
    }
    let others = ["notes.kernel", "notes.partial"].map(|name| folder.join(name));
    for path in &others {
        fs::write(path, CODE).unwrap();
        make_old(path, 20);
    }
    assert!(cache.read(&key(0)).is_some());
    cache.trim();
    assert_eq!(
        [0, 1, 2, 3, 4].map(|number| cache.read(&key(number)).is_some()),
        [true, false, false, true, true]
    );
    assert!(others.iter().all(|path| path.exists()));
}

#[test]
fn tuning_results_are_never_evicted() {
    let folder = tempfile::tempdir().unwrap();
    set_mode(folder.path(), 0o700);
    let cache = Cache { max_bytes: 0, ..cache_in(folder.path()) };
    make_old(&cache.write_tuned(&key(0), b"results").unwrap(), 1000);
    cache.write(&key(0), CODE);
    cache.trim();
    assert_eq!(cache.read(&key(0)), None);
    assert_eq!(cache.read_tuned(&key(0)).unwrap().unwrap(), b"results");
}

#[test]
fn work_that_never_returned_is_not_repeated_but_work_in_progress_is() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, key) = (Cache::new(Some(folder.path().join("cache"))), &digest(["work"]));
    assert_eq!(cache.unless_fatal(key, || cache.unless_fatal(key, || 1)), Some(Some(1)));
    assert_eq!(cache.unless_fatal(key, || 2), Some(2));
    let crash = || cache.unless_fatal(key, || std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(crash).is_err());
    assert_eq!(cache.unless_fatal(key, || 3), None);
}
