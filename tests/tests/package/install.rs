//! What `cargo xtask install` installs, and what it says to its user.

use std::env;
use std::process::Command;

use gyre_tests::tools::repository;

use crate::support::{prefix, printed, xtask};

#[test]
fn the_manual_is_installed_with_its_folders() {
    let installed = prefix().join("share/doc/gyre/docs");
    printed(Command::new("diff").arg("--recursive").arg(repository().join("docs")).arg(installed));
}

#[test]
fn a_prefix_that_is_not_on_the_path_is_pointed_out() {
    let prefix = tempfile::tempdir().unwrap();
    let mut install = xtask("install");
    assert!(printed(install.arg("--prefix").arg(prefix.path())).contains("/bin to PATH"));
    let path = env::var_os("PATH").unwrap();
    let path = env::join_paths(env::split_paths(&path).chain([prefix.path().join("bin")])).unwrap();
    assert!(!printed(install.env("PATH", path)).contains("to PATH"));
}

#[test]
fn a_tilde_that_the_shell_left_makes_no_folder() {
    let output = xtask("install").arg("--prefix=~/.local").output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("write $HOME"));
    assert!(!repository().join("~").exists());
}
