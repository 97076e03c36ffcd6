//! Installs the pinned tools outside the checkout.
//!
//! A tool is built in `.store/NAME-DIGEST`, where the digest covers its whole recipe, and the link `NAME`
//! is pointed there once it is complete. Conda prefixes and Python environments cannot be moved after
//! they are made, which is why a link is published and not the folder itself.

mod recipe;
mod table;

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::os;
use crate::process::stage;
use table::{TOOLS, Tool};

/// The file that marks a folder in the store as whole.
const COMPLETE: &str = ".complete";

/// Installs every tool that is missing or out of date.
pub fn install_all() -> Result<()> {
    TOOLS.iter().try_for_each(|tool| install(tool.name).map(drop))
}

/// Installs a tool unless it is up to date, and returns its folder.
pub fn install(name: &str) -> Result<PathBuf> {
    let tool = find(name)?;
    let root = root()?;
    let in_store = store_path(tool)?;
    let folder = root.join(&in_store);
    fs::create_dir_all(root.join(".store")).with_context(|| format!("cannot create {}", root.display()))?;

    // Another checkout may be installing the same tool. The lock ends with this function or the process.
    let lock = File::create(folder.with_added_extension("lock"))?;
    lock.lock()?;
    if !folder.join(COMPLETE).exists() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        stage(&format!("installing {name}"), || tool.recipe.install(&folder))?;
        File::create(folder.join(COMPLETE))?;
    }
    os::publish_link(&in_store, &root.join(name))?;
    Ok(folder)
}

/// Prints the table of tools.
pub fn list() -> Result<()> {
    let root = root()?;
    println!("in {}:", root.display());
    for tool in TOOLS {
        let installed = root.join(store_path(tool)?).join(COMPLETE).exists();
        println!(
            "{:<16} {:<10} {}",
            tool.name,
            if installed { "installed" } else { "missing" },
            tool.purpose
        );
    }
    Ok(())
}

fn find(name: &str) -> Result<&'static Tool> {
    TOOLS.iter().find(|tool| tool.name == name).with_context(|| {
        let names: Vec<_> = TOOLS.iter().map(|tool| tool.name).collect();
        format!("no tool is called {name}; there are {}", names.join(", "))
    })
}

fn root() -> Result<PathBuf> {
    let root = match env::var_os("GYRE_TEST_TOOLS") {
        Some(root) => root.into(),
        None => env::home_dir().context("set HOME or GYRE_TEST_TOOLS")?.join(".cache/gyre-test-tools"),
    };
    Ok(std::path::absolute(root)?)
}

/// Where a tool lives, relative to the root.
fn store_path(tool: &Tool) -> Result<PathBuf> {
    Ok(PathBuf::from(".store").join(format!("{}-{}", tool.name, &tool.recipe.digest()?[..12])))
}
