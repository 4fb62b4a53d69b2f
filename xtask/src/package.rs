//! `cargo xtask package`

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::apt;
use crate::build::build_binary;
use crate::shell::{Run, target_dir, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/tracer"),
    ("zsh", "zsh/vendor-completions/_tracer"),
    ("fish", "fish/vendor_completions.d/tracer.fish"),
];

/// Once the package is gone, nothing would be left to steer or stop its collections.
const MAINTAINER_SCRIPTS: [(&str, &str); 3] = [
    ("postinst", "systemctl daemon-reload"),
    ("prerm", r#"[ "$1" != remove ] || systemctl stop 'tracer@*'"#),
    ("postrm", "systemctl daemon-reload"),
];

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn build() -> Result<Packages> {
    apt::install("the packages", &["dpkg-dev"])?;
    let (binary, output) = (build_binary()?, target_dir().join("package"));
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("root");
    stage(&binary, &root)?;
    fs::create_dir_all(&output)?;
    let name = format!("tracer-{VERSION}-x86_64-linux");
    let packages = Packages {
        deb: output.join(format!("tracer_{VERSION}_amd64.deb")),
        tarball: output.join(format!("{name}.tar.gz")),
    };
    // The tarball holds what goes in /usr, so that it can be unpacked into /usr/local.
    Command::new("tar")
        .args(["--owner=0", "--group=0", "--sort=name", &format!("--transform=s,^usr,{name},"), "-czf"])
        .arg(&packages.tarball)
        .arg("usr")
        .current_dir(&root)
        .run()?;
    write(&root.join("DEBIAN/control"), control(scratch.path())?)?;
    for (name, line) in MAINTAINER_SCRIPTS {
        let path = root.join("DEBIAN").join(name);
        write(&path, format!("#!/bin/sh\nif [ -d /run/systemd/system ]; then {line} || true; fi\n"))?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(&root)
        .arg(&packages.deb)
        .text()?;
    Ok(packages)
}

/// Unpacks the .deb without installing it, and returns where its files are.
pub fn unpack(packages: &Packages) -> Result<PathBuf> {
    let root = target_dir().join("package/unpacked");
    if root.exists() {
        fs::remove_dir_all(&root)?;
    }
    Command::new("dpkg-deb").arg("--raw-extract").arg(&packages.deb).arg(&root).run()?;
    Ok(root)
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, contents)?)
}

fn stage(binary: &Path, root: &Path) -> Result<()> {
    let share = root.join("usr/share");
    for (shell, path) in COMPLETIONS {
        write(&share.join(path), Command::new(binary).args(["completions", shell]).text()? + "\n")?;
    }
    fs::create_dir_all(share.join("man/man1"))?;
    Command::new(binary).arg("man-pages").arg(share.join("man/man1")).run()?;
    let script = r#"
        install -Ds "$1" "$2/usr/bin/tracer"
        install -Dm644 -t "$2/usr/lib/systemd/system" packaging/tracer@.service
        install -Dm644 -t "$2/usr/share/tracer/definitions" crates/tracer-spec/definitions/*.toml
        install -Dm644 -t "$2/usr/share/doc/tracer" README.md CHANGELOG.md LICENSE-*
        cp -r docs "$2/usr/share/doc/tracer"
        cp LICENSE-MIT "$2/usr/share/doc/tracer/copyright"
        gzip -9n "$2"/usr/share/man/man1/*.1
        mkdir -p "$2/etc/tracer"
        chmod -R u=rwX,go=rX "$2"
    "#;
    Command::new("sh").args(["-ec", script, "sh"]).arg(binary).arg(root).current_dir(workspace()).run()
}

fn control(scratch: &Path) -> Result<String> {
    // dpkg-shlibdeps wants to be in a source package.
    write(&scratch.join("debian/control"), "")?;
    let needs =
        Command::new("dpkg-shlibdeps").args(["-O", "root/usr/bin/tracer"]).current_dir(scratch).text()?;
    let size = Command::new("du").args(["-sk", "root"]).current_dir(scratch).text()?;
    Ok(format!(
        "Package: tracer\nVersion: {VERSION}\nArchitecture: amd64\nMaintainer: The tracer project\nSection: devel\n\
         Priority: optional\nInstalled-Size: {}\nDepends: {}\nRecommends: libpq5\n\
         Description: always-on function flight recorder for Linux\n \
         Traces unmodified programs and the kernel with eBPF, within a CPU and a disk\n budget, and explains what it recorded.\n",
        size.split_whitespace().next().unwrap_or("0"),
        needs.trim_start_matches("shlibs:Depends=")
    ))
}
